"""A model with its KV cache and its recorded forward pass, on one device."""
