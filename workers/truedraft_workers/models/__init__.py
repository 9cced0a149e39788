"""One file for each model family, which turns its `config.json` into layer configs."""
