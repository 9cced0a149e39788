"""The table of weight formats, and weights packed for the kernels."""
