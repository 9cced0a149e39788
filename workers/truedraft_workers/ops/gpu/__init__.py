"""The ops on a GPU. `sizes.py` and `survey.py` import neither torch nor Triton."""
