"""Front door, coordinator and placement. Internal; the public API is `truedraft`."""
