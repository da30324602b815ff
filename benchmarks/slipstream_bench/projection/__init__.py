"""Projects a TPU's performance by running the real scheduler on the cost model's step times."""
