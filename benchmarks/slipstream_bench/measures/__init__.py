"""Takes a measurement, and gives it as a result."""
