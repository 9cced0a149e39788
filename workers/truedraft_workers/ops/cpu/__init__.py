"""The ops on our C++ kernels."""
