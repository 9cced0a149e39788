"""Drafters, the search for a draft tree, and its verification."""
