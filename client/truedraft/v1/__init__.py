"""Stubs generated from the `truedraft.v1` protocol."""
