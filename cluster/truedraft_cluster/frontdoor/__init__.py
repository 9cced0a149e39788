"""Where requests come in: validation, tokenizing, admission, and the gRPC and HTTP listeners."""
