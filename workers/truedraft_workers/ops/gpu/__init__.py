"""The ops on Triton kernels. `discovery.py`, `device.py` and `weights.py` do not need Triton."""
