"""Models, drafters and checkpoints as plain data. Nothing here imports torch."""
