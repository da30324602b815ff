"""The grammar and the parser for tool calls and reasoning."""
