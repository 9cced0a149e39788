"""GGUF files: their header, their names, their tokenizer and the model that they describe."""
