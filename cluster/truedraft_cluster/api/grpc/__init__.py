"""The `truedraft.v1` gRPC service."""
