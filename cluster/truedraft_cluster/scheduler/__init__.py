"""The coordinator, which owns requests and KV pages and schedules rounds. It has no tensors."""
