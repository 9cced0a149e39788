"""Triton kernels. Each does what the op of the same name in `csrc/ops.h` describes.

A parameter that is `Rows` on the host arrives as a pointer and a stride. The grid may have more
programs than the rows need, so kernels read the row count from memory.
"""
