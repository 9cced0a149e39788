"""The truedraft SDK."""
