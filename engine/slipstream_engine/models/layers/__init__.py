"""The parts that a family's layers are made of, as one shard computes them."""
