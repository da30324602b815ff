"""What a scheduler and an executor say to each other. Plain data, and no JAX.

The records that are made for each sequence at each step are msgspec structs, which are several
times quicker to build than a named tuple. They hold no cycles, so the garbage collector skips them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import msgspec

from slipstream_engine.sizes import DEFAULT_MAX_LOGPROBS, ceil_div

# As an input: the token last sampled for the span's slot, which the host has not seen yet.
LAST_SAMPLED = -1
# As a result: the row's logits were not finite, so there is no token.
NO_TOKEN = -1

NO_ADAPTER = -1  # In place of an adapter's slot: the base model alone.

MAX_LOGIT_BIASES = 300  # As OpenAI allows.


@dataclass(frozen=True, kw_only=True, slots=True)
class Sampling:
    """How to pick a token, and what to report about it."""

    temperature: float = 0.0  # Zero is greedy.
    top_k: int = 0  # Zero keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    # Presence and frequency count the output's tokens. Repetition also counts the prompt's.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token, bias)
    # A draw depends on the seed, the choice and the position, and on nothing else in the batch.
    seed: int = 0
    choice: int = 0
    logprobs: int | None = None  # How many alternatives to report. None reports no logprob at all.
    # Whether a logits processor applies. It is stored, because every step reads it for every row.
    needs_processors: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "needs_processors", bool(self.logit_bias) or self.penalizes)

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Span(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Consecutive tokens of one sequence. A decode is a span of one, a prefill a longer one."""

    slot: int
    start: int  # The position of the first token. Earlier positions are already in the pages.
    tokens: tuple[int, ...]  # Only the first may be LAST_SAMPLED.
    pages: tuple[int, ...]  # From position 0 to at least the end of the span.
    # From `Limits.first_window_page` to the end of the span, each with a page for every group.
    window_pages: tuple[int, ...] = ()
    # The recurrent state that it reads, unless it starts at position 0, and the one that it writes.
    states: tuple[int, int] = (0, 0)


class History(NamedTuple):
    prompt: tuple[int, ...]
    output: tuple[int, ...]


class Row(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A token of the step whose logits are needed."""

    token_index: int  # Among the tokens of all spans, laid end to end.
    slot: int
    position: int
    sampling: Sampling
    target: int | None = None  # Score this token instead of drawing one.
    # With penalties, it is sent once per admission to set the counts, which the device then keeps.
    history: History | None = None
    # The draft tokens of its span up to its own, each of which follows one of the rows just before
    # it. Penalties count them, and count the row's draw only if those rows drew them.
    drafts: tuple[int, ...] = ()


# By index among a plan's rows, the tokens that it may draw: token t is bit t % 8 of byte t // 8.
Masks = Mapping[int, bytes]


class LoraMatrix(NamedTuple):
    """What an adapter adds to one matrix: x @ a.T @ b. Both are in the model's dtype."""

    rank: int
    a: bytes  # [rank, inputs]
    b: bytes  # [rank, outputs], with the adapter's scale in it


AdapterLayer = Mapping[str, LoraMatrix]  # By role. The layer's other matrices stay as they are.


class AdapterLoad(NamedTuple):
    """An adapter goes into its slot a layer at a time, so that steps can run in between."""

    slot: int
    layer: int
    matrices: AdapterLayer


class StepPlan(NamedTuple):
    """Every action of a device is a field here, so other hosts need nothing but the plan."""

    # The model runs over these, and writes their keys and values to the pages. With none, the rows
    # are those of the plan before.
    spans: tuple[Span, ...]
    rows: tuple[Row, ...]
    page_copies: tuple[tuple[int, int], ...] = ()  # (from, to), once the spans are written
    # Under LongRoPE, the slots whose spans take the long factors. Their pages hold no other keys.
    long_slots: tuple[int, ...] = ()
    sample: bool = True  # False leaves the rows to a later plan, which brings their masks.
    masks: Masks | None = None
    draft: bool = False  # The draft model runs it, on a cache of its own with the same page ids.
    adapter_loads: tuple[AdapterLoad, ...] = ()  # These come first.
    adapter_slots: tuple[int, ...] = ()  # One for each span, or none if no span has an adapter.


class Logprobs(NamedTuple):
    """Of the model's own distribution, before any setting changes it. With processed_logprobs, a
    drawn token's are of the distribution that it came from, and `top` has only what that holds."""

    chosen: float
    top: tuple[tuple[int, float], ...]  # (token, logprob), most likely first


class StepResult(NamedTuple):
    """One entry for each row that was sampled."""

    tokens: list[int]
    logprobs: list[Logprobs | None]
    # An embedding model gives these, in float32 and not yet normalized. Its tokens mean nothing,
    # unless they are NO_TOKEN.
    embeddings: tuple[bytes, ...] = ()


PoolingMode = Literal["cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """How an embedding model makes one vector of a text."""

    mode: PoolingMode
    dimensions: int
    normalize: bool
    prompt: str = ""  # It comes before each text.
    as_chat: bool = False  # A text is a user's message, and the prompt is a system message.

    @property
    def reads_prefix(self) -> bool:
        """Whether it needs hidden states that a hit in the prefix cache would skip."""
        return self.mode != "lasttoken"


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """How to draft, and what that costs as a share of a step of one token."""

    max_draft_tokens: int
    prompt_lookup: tuple[int, int]  # The fewest and the most tokens that a lookup matches.
    doubling_tokens: int  # So many more tokens double a step's time.
    draft_step_cost: float | None = None  # It is None without a draft model.
    # A step that verifies also takes this share of a plain step's time: it waits for the host, and
    # its first draft tokens read more new experts than `doubling_tokens` allows for.
    wait_cost: float = 0


@dataclass(frozen=True, kw_only=True)
class Windows:
    """The groups of layers that give back the pages behind their sliding window."""

    size: int  # The keys that a query sees, its own included.
    groups: int  # Each takes a page of its own for the same tokens.
    # The size of their own pool, whose page i has the id ~i. With None, they share the main pool.
    page_count: int | None


@dataclass(frozen=True, kw_only=True)
class LoraLimits:
    slots: int  # Adapters on the device.
    rank: int  # The highest that one may have.


class CacheCounts(NamedTuple):
    """An amount of each of the cache's pools."""

    pages: int
    window_pages: int
    states: int


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What an executor was built for. A plan must stay within these."""

    vocab_size: int
    max_model_len: int
    max_sequences: int  # The number of slots.
    max_step_tokens: int
    max_step_rows: int
    # The prompt tokens that a step may carry while other sequences wait for their next token.
    max_prefill_beside_decodes: int
    page_size: int
    page_count: int
    long_rope_above: int | None = None  # LongRoPE's threshold, for a model that has one.
    speculation: Speculation | None = None
    windows: Windows | None = None
    state_count: int | None = None  # Recurrent states, for a model that has them.
    lora: LoraLimits | None = None
    max_logprobs: int = DEFAULT_MAX_LOGPROBS  # The most alternatives that a row may ask for.
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    pooling: Pooling | None = None  # With it, the model embeds and cannot generate.

    @property
    def pools(self) -> CacheCounts:
        window_pages = self.windows and self.windows.page_count
        return CacheCounts(self.page_count, window_pages or 0, self.state_count or 0)

    @property
    def cache_tokens(self) -> int:
        """The tokens that the cache holds for every layer at once."""
        pairs = zip(self.pools[:2], self.needs(1), strict=False)
        return min(count // each for count, each in pairs if each) * self.page_size

    def needs(self, length: int, span: int = 1) -> CacheCounts:
        """The most that a sequence of so many tokens holds, with spans of up to `span` tokens."""
        pages, states = ceil_div(length, self.page_size), int(self.state_count is not None)
        if not (windows := self.windows):
            return CacheCounts(pages, 0, states)
        windowed = windows.groups * min(pages, self.window_span(span))
        if windows.page_count is None:
            return CacheCounts(pages + windowed, 0, states)
        return CacheCounts(pages, windowed, states)

    def sequences_that_fit(self, length: int) -> int:
        """In the cache, if one of them is still reading its prompt and no page is shared."""
        steady, peak = self.needs(length), self.needs(length, self.max_step_tokens)
        amounts = zip(self.pools, steady, peak, strict=True)
        return max(0, min(1 + (count - most) // each for count, each, most in amounts if each))

    def first_window_page(self, position: int) -> int:
        """The first page that a windowed layer reads for a span that starts there. The TPU's kernel
        reads one key more than the window has."""
        return max(position - self.windows.size, 0) // self.page_size if self.windows else 0

    def window_span(self, tokens: int) -> int:
        """The most pages from there to the end of a span of so many tokens."""
        assert self.windows
        return ceil_div(self.windows.size + tokens - 1, self.page_size) + 1

    def is_long(self, length: int) -> bool:
        """Whether a sequence of so many tokens takes LongRoPE's long factors, at every position."""
        return self.long_rope_above is not None and length > self.long_rope_above


# Start-up may downgrade these settings after a failure.
Fallback = Literal["kernels", "compiler_options", "cache_size", "layout"]
PROGRAM_FAULT_WARNING = "Steps will be slower or larger than planned, since {}."


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """How the engine was set up, for the start-up lines and for benchmark results."""

    platform: str
    device: str
    chips: int
    dtype: str
    quantization: str
    kv_cache_dtype: str
    dummy_weights: bool
    kernels: str
    weight_bytes: int
    cache_bytes: int
    fallbacks: dict[Fallback, str] = field(default_factory=dict)  # Each has its warning.
    # What the compiler made of the programs that costs speed or memory, such as a cache's copy.
    program_faults: tuple[str, ...] = ()
    draft_bytes: int = 0  # A draft model's weights and cache, which the sizes above leave out.


class PendingStep(Protocol):
    def result(self) -> StepResult:
        """Waits for the device."""


class Executor(Protocol):
    @property
    def limits(self) -> Limits: ...

    @property
    def info(self) -> EngineInfo: ...

    def execute(self, plan: StepPlan) -> PendingStep:
        """Queues a step behind the earlier ones, and does not wait for the device."""
