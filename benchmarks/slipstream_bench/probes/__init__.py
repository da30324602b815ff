"""Probes of a server under faults, floods and hostile input. Each starts its own, on loopback."""
