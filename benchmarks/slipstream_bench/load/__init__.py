"""Puts load on a server, and times its answers."""
