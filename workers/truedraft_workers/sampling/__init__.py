"""Logits processors, grammar masks and the sampler."""
