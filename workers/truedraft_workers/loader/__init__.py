"""Finds, checks and reads checkpoints."""
