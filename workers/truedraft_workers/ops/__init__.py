"""The fused ops that models are written against, and their operands."""
