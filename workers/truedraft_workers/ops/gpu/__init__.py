"""The ops on Triton kernels. `discovery.py` and `device.py` can be imported without Triton."""
