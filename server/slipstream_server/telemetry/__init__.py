"""Metrics and logs. They are handed plain data, and import no part of the request path."""
