"""Trains a block drafter on the target's answers, in plain torch instead of our own ops."""
