"""Takes measurements, and returns them as results."""
