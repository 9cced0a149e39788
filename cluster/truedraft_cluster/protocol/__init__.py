"""Requests, outputs, errors and limits, which all the other packages share."""
