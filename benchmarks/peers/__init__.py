"""Other CPU engines, installed and served so that `truedraft bench` can time them."""
