"""Picks tokens from logits whose vocabulary is split over the shards, inside `shard_map`."""
