"""Plans memory, layout and speed from a config alone, and checks plans with the TPU compiler."""
