"""Runs a step: the executor, its compiled programs, and the packing of a plan into arrays."""
