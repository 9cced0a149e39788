"""Finding, checking and reading checkpoints. Only `reader` imports torch."""
