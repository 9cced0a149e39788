"""Measurements that the performance page cites."""
