"""The parts of `truedraft bench`: configurations take turns, and their runs become a report."""
