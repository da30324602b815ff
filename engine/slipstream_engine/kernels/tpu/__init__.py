"""The kernels of a TPU: attention in Pallas, and XLA for the rest."""
