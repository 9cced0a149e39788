"""Checks each op of a back end against the portable kernels, for `doctor --verify`."""
