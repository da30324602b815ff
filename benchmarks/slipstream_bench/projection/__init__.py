"""What the real scheduler would do, if each step took its price. No measurement."""
