"""Decides what each step computes. Token ids and plain data only."""
