"""Each op on a GPU against the same op on the CPU, for tests and for `doctor --verify`."""
