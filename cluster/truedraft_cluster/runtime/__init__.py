"""Everything that knows about Ray: starting it, the actors, and calls to them."""
