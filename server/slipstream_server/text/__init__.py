"""Tokenizers, chat templates, grammars and tool calls: all that lies between text and token ids."""
