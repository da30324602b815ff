"""Packs a step plan into padded arrays on the host, and unpacks them on the device.

Each program's inputs go to the device as one int32 array, because a small transfer costs the same
whatever its size. Every step gets a new array, because a CPU device may read it in place later.

To add a sampling parameter, give it a field in `contract.Sampling` and in `RowOptions`, a column in
`_ROW_COLUMNS` and a value in `pack_sample`. The code in sampling/ then reads it from `options`. A
parameter that edits logits goes through `pack_processors` and `ProcessorInputs` instead.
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

from slipstream_engine.contract import (
    MAX_LOGIT_BIASES,
    NO_ADAPTER,
    History,
    Limits,
    Masks,
    Row,
    Sampling,
    StepPlan,
)
from slipstream_engine.kernels.interface import Spans
from slipstream_engine.runtime import page_table, window_tables
from slipstream_engine.sampling.processors import MAX_COUNT, ProcessorInputs
from slipstream_engine.sampling.records import RowOptions

Array = TypeVar("Array", NDArray[np.int32], jax.Array)
Shapes = dict[str, tuple[int, ...]]

# Below this, dividing by the temperature could overflow, and the answer is greedy's anyway.
_MIN_TEMPERATURE = 1e-5
_MAX_TEMPERATURE = 1e30
_MAX_REPETITION = 1e10  # Beyond this penalty or its inverse, a logit could overflow.
_SEED_BITS = 2**64 - 1

# The words of one row of `sample`'s input, named as in `RowOptions`: "i" is int32, "f" float32.
_ROW_COLUMNS = {
    "slot": "i",
    "temperature": "f",
    "top_k": "i",
    "top_p": "f",
    "log_min_p": "f",
    "choice": "i",
    "position": "i",
    "target": "i",
    "logprobs": "i",
}
_ROW = struct.Struct(f"<{''.join(_ROW_COLUMNS.values())}Q")  # The seed takes the last two words.
_GREEDY = Sampling()


class ForwardInputs(NamedTuple):
    tokens: jax.Array  # [tokens]
    slots: jax.Array  # [tokens] the slot of each token's sequence
    spans: tuple[Spans, ...]  # For each group of pages.
    states: jax.Array | None  # [spans, 2]
    row_tokens: jax.Array  # [max rows] which tokens' hidden states to keep
    is_long: jax.Array | None  # [tokens] whether each token takes LongRoPE's long factors
    adapter_slots: jax.Array | None  # [tokens]


class SampleInputs(NamedTuple):
    live_rows: jax.Array  # []
    slots: jax.Array  # [rows] the slot that keeps each token; out of range to keep none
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
        **window_tables.shapes(limits, spans, tokens),
    }
    if limits.state_count is not None:
        shapes["states"] = (spans, 2)
    if limits.long_rope_above:
        shapes["is_long"] = (tokens,)
    if limits.lora:
        shapes["adapter_slots"] = (tokens,)
    return shapes


def pack_forward(
    plan: StepPlan, limits: Limits, tokens: int
) -> tuple[NDArray[np.int32], NDArray[np.int32] | None]:
    """The packed inputs, and a whole page table if the step's pages do not fit in them."""
    packed, fields = _new_packed(forward_shapes(limits, tokens))
    slots = [span.slot for span in plan.spans]
    first_positions = [span.start for span in plan.spans]
    span_tokens = [span.tokens for span in plan.spans]
    span_pages = [span.pages for span in plan.spans]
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
    if limits.lora:
        fields["adapter_slots"][:] = NO_ADAPTER
        if plan.adapter_slots:
            fields["adapter_slots"][:total] = np.repeat(plan.adapter_slots, lengths)
    if limits.windows:
        window_tables.pack(fields, plan.spans, lengths, limits)
    if limits.state_count is not None:
        fields["states"][: len(ends)] = [span.states for span in plan.spans]
    pages = _ints(itertools.chain.from_iterable(span_pages))
    return packed, page_table.pack(fields, pages, page_counts, limits)


def unpack_forward(
    packed: jax.Array, whole_table: jax.Array, limits: Limits, tokens: int
) -> ForwardInputs:
    fields = _views(packed, forward_shapes(limits, tokens))
    table = page_table.unpack(fields, whole_table)
    spans = Spans(fields["live"][0], fields["starts"], fields["positions"], table)
    return ForwardInputs(
        tokens=fields["tokens"],
        slots=fields["slots"],
        spans=(spans, *window_tables.unpack(fields, spans)),
        states=fields.get("states"),
        row_tokens=fields["row_tokens"],
        is_long=fields["is_long"] != 0 if limits.long_rope_above else None,
        adapter_slots=fields.get("adapter_slots"),
    )


def sample_shapes(rows: int) -> Shapes:
    return {"live": (1,), "rows": (rows, _ROW.size // 4)}


def pack_sample(plan: StepPlan, limits: Limits, rows: int) -> NDArray[np.int32]:
    padding = Row(token_index=0, slot=limits.max_sequences, position=0, sampling=_GREEDY)
    pack, words = _ROW.pack, []
    no_slot, vocab_size = limits.max_sequences, limits.vocab_size
    for row in (*plan.rows, padding):
        sampling, target = row.sampling, row.target
        temperature, top_k, logprobs = sampling.temperature, sampling.top_k, sampling.logprobs
        if not (temperature >= _MIN_TEMPERATURE and target is None and top_k != 1):
            # A top-k of 1 leaves one token for processed logprobs, and greedy choice cuts none.
            top_k = int(top_k == 1 and temperature >= _MIN_TEMPERATURE and target is None)
            temperature = 0.0
        elif temperature > _MAX_TEMPERATURE:
            temperature = _MAX_TEMPERATURE
        words.append(
            pack(  # In the order of _ROW_COLUMNS.
                row.slot if target is None else no_slot,
                temperature,
                top_k if top_k < vocab_size else 0,
                sampling.top_p,
                math.log(sampling.min_p) if sampling.min_p else -math.inf,
                sampling.choice,
                row.position,
                -1 if target is None else target,
                -1 if logprobs is None else logprobs,
                sampling.seed & _SEED_BITS,
            )
        )
    packed, fields = _new_packed(sample_shapes(rows))
    live = fields["live"][0] = len(plan.rows)
    table = np.frombuffer(b"".join(words), "<i4").reshape(live + 1, -1)
    fields["rows"][:live] = table[:live]
    fields["rows"][live:] = table[live]
    return packed


def unpack_sample(packed: jax.Array, rows: int) -> SampleInputs:
    fields = _views(packed, sample_shapes(rows))
    columns = {
        name: fields["rows"][:, index].view(np.dtype(code))
        for index, (name, code) in enumerate(_ROW_COLUMNS.items())
    }
    slots, seed = columns.pop("slot"), fields["rows"][:, -2:].view(jnp.uint32)
    return SampleInputs(fields["live"][0], slots, RowOptions(seed=seed, **columns))


def needs_processors(plan: StepPlan) -> bool:
    return any(map(operator.attrgetter("sampling.needs_processors"), plan.rows))


def processor_shapes(limits: Limits, rows: int) -> Shapes:
    shapes: Shapes = {
        "counted_slots": (rows,),
        "bias_counts": (rows,),
        "masked": (rows,),
        "penalties": (rows, 3),  # presence, frequency, repetition
    }
    if limits.speculation:
        shapes["drafts"] = (rows, limits.speculation.max_draft_tokens)
    return shapes


def pack_processors(plan: StepPlan, masks: Masks, limits: Limits, rows: int) -> NDArray[np.int32]:
    packed, fields = _new_packed(processor_shapes(limits, rows))
    slots, penalties = fields["counted_slots"], fields["penalties"].view(np.float32)
    slots[:], penalties[:, 2] = limits.max_sequences, 1
    if limits.speculation:
        fields["drafts"][:] = -1
    for index, row in enumerate(plan.rows):
        sampling = row.sampling
        if sampling.penalizes and row.target is None:
            slots[index] = row.slot
            repetition = min(max(sampling.repetition_penalty, 1 / _MAX_REPETITION), _MAX_REPETITION)
            penalties[index] = sampling.presence_penalty, sampling.frequency_penalty, repetition
            if row.drafts:
                fields["drafts"][index, : len(row.drafts)] = row.drafts[::-1]
        if sampling.logit_bias and row.target is None:
            fields["bias_counts"][index] = len(sampling.logit_bias)
    fields["masked"][list(masks)] = True
    return packed


def bias_shapes(rows: int) -> Shapes:
    return {"tokens": (rows, MAX_LOGIT_BIASES), "biases": (rows, MAX_LOGIT_BIASES)}


def pack_biases(plan: StepPlan, rows: int) -> NDArray[np.int32] | None:
    """Returns None if no row has a logit bias. Biases are large, so they are sent separately."""
    if not any(map(operator.attrgetter("sampling.logit_bias"), plan.rows)):
        return None
    packed, fields = _new_packed(bias_shapes(rows))
    for index, row in enumerate(plan.rows):
        if (count := len(row.sampling.logit_bias)) and row.target is None:
            tokens, biases = zip(*row.sampling.logit_bias, strict=True)
            fields["tokens"][index, :count] = tokens
            fields["biases"].view(np.float32)[index, :count] = biases
    return packed


def unpack_processors(
    packed: jax.Array, packed_biases: jax.Array, banned: jax.Array, limits: Limits
) -> ProcessorInputs:
    fields = _views(packed, processor_shapes(limits, len(banned)))
    presence, frequency, repetition = fields["penalties"].view(jnp.float32).T
    biases = _views(packed_biases, bias_shapes(len(banned)))
    return ProcessorInputs(
        counted_slots=fields["counted_slots"],
        presence=presence,
        frequency=frequency,
        repetition=repetition,
        masked=fields["masked"] != 0,
        bias_counts=fields["bias_counts"],
        bias_tokens=biases["tokens"],
        biases=biases["biases"].view(jnp.float32),
        banned=banned,
        drafts=fields.get("drafts"),
    )


def pack_banned(masks: Masks, shape: tuple[int, ...]) -> NDArray[np.uint32]:
    """[rows, padded vocab / 32]. The masks are inverted, so that other rows can stay zero."""
    banned = np.zeros(shape, np.uint32)
    for index, mask in masks.items():
        banned.view(np.uint8)[index, : len(mask)] = ~np.frombuffer(mask, np.uint8)
    return banned


def pack_counts(history: History, vocab: int) -> NDArray[np.uint16]:
    """A sequence's token counts, [vocab], in the encoding that sampling/processors.py describes."""
    output_counts = np.bincount(np.array(history.output, np.intp), minlength=vocab)
    counts = (2 * np.minimum(output_counts, MAX_COUNT)).astype(np.uint16)
    counts[list(history.prompt)] |= 1
    return counts


def packed_size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _ints(values: Iterable[int]) -> NDArray[np.int32]:
    return np.fromiter(values, np.int32)


def _new_packed(shapes: Shapes) -> tuple[NDArray[np.int32], dict[str, NDArray[np.int32]]]:
    """Returns an array of zeros, and a view into it for each field."""
    packed = np.zeros(packed_size(shapes), np.int32)
    return packed, _views(packed, shapes)


def _views(packed: Array, shapes: Shapes) -> dict[str, Array]:
    """Cuts the packed array into its fields, the same way on the host and on the device."""
    fields: dict[str, Any] = {}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape)
        fields[name] = packed[start:end].reshape(shape)
    return fields
