"""What the coordinator and the ranks say to each other. Nothing here imports torch."""
