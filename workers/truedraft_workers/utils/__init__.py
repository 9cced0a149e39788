"""Host memory, processes and start-up errors. It imports no other package of ours."""
