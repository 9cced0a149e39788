"""Drafters: whatever guesses the target's next tokens."""
