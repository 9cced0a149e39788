"""The all-gather of tensor parallelism, over shared memory, gloo or NCCL."""
