"""The gRPC and HTTP APIs. Each is a thin layer over the one request type."""
