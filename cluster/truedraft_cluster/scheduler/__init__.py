"""The coordinator, which owns requests and KV pages and plans each round. It has no tensors."""
