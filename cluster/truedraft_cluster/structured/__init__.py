"""Grammars for structured output, and parsers for reasoning and tool calls."""
