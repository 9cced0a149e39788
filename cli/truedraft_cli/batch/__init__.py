"""`truedraft batch`: reading the requests, sending them, and keeping the results."""
