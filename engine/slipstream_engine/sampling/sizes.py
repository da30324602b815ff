"""The sizes that the sampler works in. The cost model reads them too, so this imports no JAX."""

# A run is this many consecutive token ids, one in each lane of a TPU. A shard holds whole runs,
# since `sharding.VOCAB_UNIT` is this size.
RUN = 128
# A TPU stores this many rows of a run together, so reading fewer would save nothing.
TILE_ROWS = 8
# A top-k of at most this many tokens is drawn from a list of them. Published defaults go up to 64.
SHORTLIST = 64
# The list is filled from this many runs at a time, so that a smaller k reads less.
RUNS_AT_ONCE = 32
# A row's logit biases are added this many at a time. It divides MAX_LOGIT_BIASES.
BIASES_AT_ONCE = 20
