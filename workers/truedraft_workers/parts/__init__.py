"""What a model is made of, as plain data: each part's options, tensors and cached state.

A family's config becomes parts, and `layers/` has the class that computes each. Nothing here needs
torch, so checkpoints are checked and memory is planned without it.
"""
