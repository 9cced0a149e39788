"""Layers that models and drafters share. Each holds one rank's shard of its weights."""
