"""The results of measurements, and the files that store them."""
