"""Reads a command line as vLLM would, and says it again in our own flags."""
