"""Fits a replica to a machine: cores, memory and how its ranks talk."""
