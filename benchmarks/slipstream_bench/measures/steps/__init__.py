"""The engine alone, one step at a time."""
