"""Admits requests, applies chat templates, tokenizes, and hands the result to a replica."""
