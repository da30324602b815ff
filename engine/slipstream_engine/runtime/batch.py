"""A step plan as padded arrays.

Each call's inputs cross to the device as one int32 array, since a transfer costs the same whatever
its size. That array is new every step: on CPU the device may read it in place, later.
"""

import itertools
import math
import operator
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.contract import MAX_LOGIT_BIASES, History, Limits, Masks, StepPlan
from slipstream_engine.kernels.interface import Spans
from slipstream_engine.runtime import page_table
from slipstream_engine.sampling.processors import MAX_COUNT, Steering
from slipstream_engine.sampling.records import RowOptions

Array = TypeVar("Array", NDArray[np.int32], jax.Array)
Shapes = dict[str, tuple[int, ...]]

# Below this, dividing by the temperature could overflow, and the answer is greedy's anyway.
_MIN_TEMPERATURE = 1e-5
_MAX_TEMPERATURE = 1e30
_MAX_REPETITION = 1e10  # Beyond this or its inverse, a logit could overflow.
_ROW = struct.Struct("<6i3fQ")  # A row's part of each field of `sample_shapes`.
_SEED_BITS = 2**64 - 1


class ForwardInputs(NamedTuple):
    tokens: jax.Array  # [tokens]
    slots: jax.Array  # [tokens] the slot of each token's sequence
    spans: Spans
    row_tokens: jax.Array  # [max rows] which tokens' hidden states to keep
    is_long: jax.Array | None  # [tokens] under LongRoPE, which take the long factors


class SampleInputs(NamedTuple):
    live_rows: jax.Array  # []
    slots: jax.Array  # [rows] where to keep each token; past the last slot, nowhere
    options: RowOptions


def forward_shapes(limits: Limits, tokens: int) -> Shapes:
    spans = min(tokens, limits.max_sequences)
    shapes: Shapes = {
        "tokens": (tokens,),
        "slots": (tokens,),
        "positions": (tokens,),
        "live": (1,),
        "starts": (spans + 1,),
        "row_tokens": (limits.max_step_rows,),
        **page_table.shapes(limits, spans),
    }
    if limits.long_rope_above:
        shapes["is_long"] = (tokens,)
    return shapes


def pack_forward(
    plan: StepPlan, limits: Limits, tokens: int
) -> tuple[NDArray[np.int32], NDArray[np.int32] | None]:
    """The packed inputs, and a whole page table if the step's pages do not fit in them."""
    shapes = forward_shapes(limits, tokens)
    packed = np.zeros(packed_size(shapes), np.int32)
    fields = _views(packed, shapes)
    fields_in_turn: list[Any] = list(itertools.chain.from_iterable(plan.spans))
    slots, first_positions, span_tokens, span_pages = (fields_in_turn[x::4] for x in range(4))
    lengths, page_counts = _ints(map(len, span_tokens)), _ints(map(len, span_pages))
    ends = np.cumsum(lengths)
    total = ends[-1]
    fields["tokens"][:total] = _ints(itertools.chain.from_iterable(span_tokens))
    fields["slots"][:total] = np.repeat(_ints(slots), lengths)
    fields["positions"][:total] = np.arange(total) + np.repeat(
        _ints(first_positions) - (ends - lengths), lengths
    )
    fields["live"][0] = len(ends)
    fields["starts"][1:] = total
    fields["starts"][1 : len(ends) + 1] = ends
    fields["row_tokens"][: len(plan.rows)] = [row.token_index for row in plan.rows]
    if plan.long_slots:
        fields["is_long"][:total] = np.repeat(np.isin(slots, plan.long_slots), lengths)
    pages = _ints(itertools.chain.from_iterable(span_pages))
    return packed, page_table.pack(fields, pages, page_counts, limits)


def unpack_forward(
    packed: jax.Array, whole_table: jax.Array, limits: Limits, tokens: int
) -> ForwardInputs:
    fields = _views(packed, forward_shapes(limits, tokens))
    table = page_table.unpack(fields, whole_table)
    spans = Spans(fields["live"][0], fields["starts"], fields["positions"], table)
    is_long = fields["is_long"] != 0 if limits.long_rope_above else None
    return ForwardInputs(fields["tokens"], fields["slots"], spans, fields["row_tokens"], is_long)


def sample_shapes(rows: int) -> Shapes:
    return {
        "live": (1,),
        "integers": (rows, 6),  # slot, top-k, choice, position, target, logprobs
        "floats": (rows, 3),  # temperature, top-p, the log of min-p
        "seeds": (rows, 2),  # the low and the high word
    }


def pack_sample(plan: StepPlan, limits: Limits, rows: int) -> NDArray[np.int32]:
    pack, words = _ROW.pack, []
    for _, slot, position, sampling, target, _ in plan.rows:
        temperature, top_k, logprobs = sampling.temperature, sampling.top_k, sampling.logprobs
        draws = temperature >= _MIN_TEMPERATURE and target is None and top_k != 1
        words.append(
            pack(
                slot if target is None else limits.max_sequences,
                top_k if top_k < limits.vocab_size else 0,
                sampling.choice,
                position,
                -1 if target is None else target,
                -1 if logprobs is None else logprobs,
                min(temperature, _MAX_TEMPERATURE) if draws else 0.0,
                sampling.top_p,
                math.log(sampling.min_p) if sampling.min_p else -math.inf,
                sampling.seed & _SEED_BITS,
            )
        )
    shapes = sample_shapes(rows)
    packed = np.zeros(packed_size(shapes), np.int32)
    fields = _views(packed, shapes)
    live = fields["live"][0] = len(words)
    table = np.frombuffer(b"".join(words), "<i4").reshape(live, _ROW.size // 4)
    fields["integers"][:live] = table[:, :6]
    fields["integers"][live:] = (limits.max_sequences, 0, 0, 0, -1, -1)
    fields["floats"][:live] = table[:, 6:9]
    fields["seeds"][:live] = table[:, 9:]
    return packed


def unpack_sample(packed: jax.Array, rows: int) -> SampleInputs:
    fields = _views(packed, sample_shapes(rows))
    slots, top_k, choice, position, target, logprobs = fields["integers"].T
    temperature, top_p, log_min_p = fields["floats"].view(jnp.float32).T
    seed = fields["seeds"].view(jnp.uint32)
    options = RowOptions(
        temperature, top_k, top_p, log_min_p, seed, choice, position, target, logprobs
    )
    return SampleInputs(fields["live"][0], slots, options)


def needs_processors(plan: StepPlan) -> bool:
    return any(map(operator.attrgetter("sampling.needs_processors"), plan.rows))


def steering_shapes(rows: int) -> Shapes:
    return {
        "integers": (rows, 3),  # the slot that keeps count, the number of biases, whether masked
        "penalties": (rows, 3),  # presence, frequency, repetition
    }


def pack_steering(plan: StepPlan, masks: Masks, limits: Limits, rows: int) -> NDArray[np.int32]:
    shapes = steering_shapes(rows)
    packed = np.zeros(packed_size(shapes), np.int32)
    fields = _views(packed, shapes)
    integers, penalties = fields["integers"], fields["penalties"].view(np.float32)
    integers[:, 0], penalties[:, 2] = limits.max_sequences, 1
    for index, (_, slot, _, sampling, target, _) in enumerate(plan.rows):
        if sampling.penalizes and target is None:
            integers[index, 0] = slot
            repetition = min(max(sampling.repetition_penalty, 1 / _MAX_REPETITION), _MAX_REPETITION)
            penalties[index] = sampling.presence_penalty, sampling.frequency_penalty, repetition
        if sampling.logit_bias:
            integers[index, 1] = len(sampling.logit_bias)
    integers[list(masks), 2] = True
    return packed


def bias_shapes(rows: int) -> Shapes:
    return {"tokens": (rows, MAX_LOGIT_BIASES), "biases": (rows, MAX_LOGIT_BIASES)}


def pack_biases(plan: StepPlan, rows: int) -> NDArray[np.int32] | None:
    """None if no row has one. They are a hundred times the rest, so they travel apart."""
    if not any(map(operator.attrgetter("sampling.logit_bias"), plan.rows)):
        return None
    shapes = bias_shapes(rows)
    packed = np.zeros(packed_size(shapes), np.int32)
    fields = _views(packed, shapes)
    for index, row in enumerate(plan.rows):
        if count := len(row.sampling.logit_bias):
            tokens, biases = zip(*row.sampling.logit_bias, strict=True)
            fields["tokens"][index, :count] = tokens
            fields["biases"].view(np.float32)[index, :count] = biases
    return packed


def unpack_steering(packed: jax.Array, packed_biases: jax.Array, banned: jax.Array) -> Steering:
    fields = _views(packed, steering_shapes(len(banned)))
    slots, bias_counts, masked = fields["integers"].T
    presence, frequency, repetition = fields["penalties"].view(jnp.float32).T
    fields = _views(packed_biases, bias_shapes(len(banned)))
    return Steering(
        counted_slots=slots,
        presence=presence,
        frequency=frequency,
        repetition=repetition,
        masked=masked != 0,
        bias_counts=bias_counts,
        bias_tokens=fields["tokens"],
        biases=fields["biases"].view(jnp.float32),
        banned=banned,
    )


def pack_banned(masks: Masks, shape: tuple[int, ...]) -> NDArray[np.uint32]:
    """[rows, padded vocab / 32]. The masks are inverted, so that other rows can stay zero."""
    banned = np.zeros(shape, np.uint32)
    for index, mask in masks.items():
        banned.view(np.uint8)[index, : len(mask)] = ~np.frombuffer(mask, np.uint8)
    return banned


def pack_counts(history: History, vocab: int) -> NDArray[np.uint16]:
    """[vocab], as `steering` reads them."""
    said = np.bincount(np.array(history.output, np.intp), minlength=vocab)
    counts = (2 * np.minimum(said, MAX_COUNT)).astype(np.uint16)
    counts[list(history.prompt)] |= 1
    return counts


def packed_size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _ints(values: Iterable[int]) -> NDArray[np.int32]:
    return np.fromiter(values, np.int32)


def _views(packed: Array, shapes: Shapes) -> dict[str, Array]:
    """Cuts the packed array into its fields, the same way on the host and on the device."""
    fields: dict[str, Any] = {}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape)
        fields[name] = packed[start:end].reshape(shape)
    return fields
