"""The `truedraft` command. Internal; the public API is `truedraft`."""
