"""Finds the cheapest TPU hosts that would carry a load within its latency limits."""
