"""What every layer needs of the host, and how start-up reports. It imports no other package."""
