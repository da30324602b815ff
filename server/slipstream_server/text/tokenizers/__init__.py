"""Tokenizers, and the detokenizer that streams their text."""
