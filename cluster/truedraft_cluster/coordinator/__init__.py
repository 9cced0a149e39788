"""Owns requests and KV pages, and decides what each round computes. Holds no tensors."""
