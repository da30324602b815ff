"""What fits where, worked out from a config alone, and proved with the TPU compiler."""
