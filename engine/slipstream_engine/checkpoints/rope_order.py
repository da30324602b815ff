"""Detects from trained weights which elements of a head RoPE rotates as a pair.

MaxText's converters write either order, and a tree does not record which.
"""

import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slipstream_engine.checkpoints.tensors import NamedArray
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig, plain_name, role_of
from slipstream_engine.options import RopeOrder

log = logging.getLogger(__name__)

_LAYERS = 8  # The first layers, which are held in memory until the order is known.
_MIN_Z_SCORE = 6  # Standard deviations. Chance reaches this once in a billion.


def sampled_layers(config: ModelConfig) -> range:
    return range(min(config.layers, _LAYERS))


def in_halves(
    where: str, config: ModelConfig, given: RopeOrder, tensors: Iterator[NamedArray]
) -> Iterator[NamedArray]:
    """Yields the tensors in "halves" order. Queries and keys of `sampled_layers` come first."""
    pairs = [(plain_name("query", x), plain_name("key", x)) for x in sampled_layers(config)]
    held: dict[str, NDArray[Any]] = {}
    while not all(name in held for pair in pairs for name in pair):
        held.update([next(tensors)])
    votes = np.concatenate([_votes(config, held[query], held[key]) for query, key in pairs], axis=1)
    order = _choose_order(where, config, given, _order_of(votes))
    released = ((name, held.pop(name)) for name in list(held))
    for name, array in itertools.chain(released, tensors):
        if order == "interleaved" and role_of(name) in ("query", "key"):
            by_pair = array.reshape(-1, config.first_attention.head_size // 2, 2, config.width)
            array = by_pair.swapaxes(1, 2).reshape(array.shape)
        yield name, array


def _votes(config: ModelConfig, query: NDArray[Any], key: NDArray[Any]) -> NDArray[np.int8]:
    """Returns [2, votes] of 1, 0 or -1, for halves and interleaved. A wrong order sums to about 0.

    A head that prefers some distance has learnt keys that are its queries, turned within each
    pair. That makes q[a]·k[b] - q[b]·k[a] large for the rows a and b of a pair. Each vote compares
    it with the same for a and the b of the pair before.
    """

    def unit_rows(matrix: NDArray[Any]) -> NDArray[np.float32]:  # [kv_heads, group, head, width]
        rows = matrix.astype(np.float32)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        return rows.reshape(
            config.first_attention.kv_heads, -1, config.first_attention.head_size, config.width
        )

    with np.errstate(all="ignore"):  # A row of zeros gives NaN, which casts no vote.
        products = unit_rows(query) @ unit_rows(key).swapaxes(2, 3)
        turns = np.abs(products - products.swapaxes(2, 3)).sum(axis=1)  # [kv_heads, head, head]
    rows = np.arange(config.first_attention.head_size)
    votes = []
    for a, b in (rows.reshape(2, -1), rows.reshape(-1, 2).T):
        own, other = turns[:, a[1:], b[1:]].ravel(), turns[:, a[1:], b[:-1]].ravel()
        votes.append((own > other).astype(np.int8) - (own < other))
    return np.stack(votes)


def _order_of(votes: NDArray[np.int8]) -> RopeOrder | None:
    halves, interleaved = votes.sum(axis=1) / np.sqrt(max(votes.shape[1], 1))
    if halves >= max(_MIN_Z_SCORE, 2 * interleaved):
        return "halves"
    return "interleaved" if interleaved >= max(_MIN_Z_SCORE, 2 * halves) else None


def _choose_order(
    where: str, config: ModelConfig, given: RopeOrder, found: RopeOrder | None
) -> RopeOrder:
    if found and given not in ("auto", found):
        raise SetupError(
            f"the weights in {where} were trained with RoPE's order {found}, "
            f"so --rope-order {given} would give nonsense; leave that flag out"
        )
    if found:
        log.info("RoPE's order, by the weights: %s", found)
        return found
    if given != "auto":
        return given
    if config.first_attention.rope.scaling == "llama3":
        raise SetupError(
            f"{where} does not show how its heads are ordered, and a wrong guess gives nonsense: "
            "pass --rope-order interleaved if it was converted from Meta's .pth files of Llama "
            "3.1 or 3.3, or if MaxText's model_name or rope_type was llama3.1, "
            "and otherwise --rope-order halves"
        )
    return "halves"
