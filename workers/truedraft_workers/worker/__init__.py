"""A rank: it loads its shards, warms up, and runs the coordinator's plans."""
