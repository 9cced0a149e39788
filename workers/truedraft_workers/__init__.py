"""Ranks: model shards, drafters and kernels. Internal; the public API is `truedraft`."""
