"""One run that measures every target of speed, beside the peers and the machine's limit."""
