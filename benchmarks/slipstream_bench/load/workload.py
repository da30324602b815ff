"""What a run sends, and when."""

import hashlib
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Share = Annotated[float, Meta(gt=0, le=1)]
Temperature = Annotated[float, Meta(ge=0, le=1e6)]
Api = Literal["completions", "chat"]
Lengths = Literal["fixed", "uniform", "lognormal"]
Latency = Literal["ttft", "tpot", "e2el"]


class Workload(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    num_prompts: Count = 32  # With several turns, this counts conversations.
    # With neither a concurrency nor a rate, all requests are sent at once.
    max_concurrency: Count | None = None
    request_rate: Positive | None = None
    per_chip: bool = False  # Multiplies the three fields above by the server's chips.

    input_len: Count = 128  # Both lengths are means, unless `lengths` is fixed.
    output_len: Count = 128
    lengths: Lengths = "fixed"
    # These three bound lognormal lengths, and a data set's.
    max_input_len: Count | None = None
    max_output_len: Count | None = None
    max_total_len: Annotated[int, Meta(ge=2)] | None = None
    prefix_len: Annotated[int, Meta(ge=0)] = 0  # Shared tokens, on top of `input_len`.
    num_prefixes: Count = 1
    turns: Count = 1
    n: Count = 1  # Choices in each request. A later turn follows the first of them.
    lora_modules: tuple[str, ...] = ()  # Each chat asks for one of these adapters, at random.

    dataset: str | None = None
    own_output_lens: bool = True  # Use the data set's answer lengths, where it has them.
    tokenizer: str | None = None  # Measures the data set's texts.

    api: Api = "completions"
    ignore_eos: bool = True  # Otherwise the model ends each answer, and its length is only a limit.
    temperature: Temperature = 0.0
    top_p: Share = 1.0
    # None leaves these two out of the request, so the server takes the model's default.
    top_k: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None
    repetition_penalty: Positive | None = None
    goodput: dict[Latency, Positive] = {}  # Limits, in milliseconds.

    seed: int = 0  # Seeds the content of the prompts.
    shape_seed: int = 0  # Seeds lengths, arrivals, adapters and the choice from a data set.

    def __post_init__(self) -> None:
        for side, longest in zip(("input", "output"), self.random_limits, strict=False):
            mean = getattr(self, f"{side}_len")
            if self.lengths == "lognormal" and mean >= longest:
                raise ValueError(
                    f"{side}_len {mean} must be less than max_{side}_len {longest}; "
                    f"see --max-{side}-len and --max-total-len"
                )
        if self.dataset and self.lengths != "fixed":
            raise ValueError(f"a data set has its own lengths, so they cannot be {self.lengths}")
        check_sampling(self.temperature, self.top_p, self.top_k)

    @property
    def sampling_settings(self) -> dict[str, Any]:
        """The sampling parameters that are sent with each request."""
        names = ("temperature", "top_p", "top_k", "repetition_penalty")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def request_settings(self) -> dict[str, Any]:
        """A seed gives two servers the same answers, where the draws decide their lengths."""
        seeded = {"seed": self.seed % 2**31} if self.temperature and not self.ignore_eos else {}
        return self.sampling_settings | {"ignore_eos": self.ignore_eos} | seeded

    @property
    def random_limits(self) -> tuple[int, int, int]:
        """The most tokens in, out and in all. The defaults are those of JetStream's benchmark."""
        return self.max_input_len or 1024, self.max_output_len or 1024, self.max_total_len or 2048

    def with_default_limits(self) -> "Workload":
        """Fills in the default limits of random lengths. A data set has no default limits."""
        if self.dataset:
            return self
        names = ("max_input_len", "max_output_len", "max_total_len")
        return msgspec.structs.replace(self, **dict(zip(names, self.random_limits, strict=True)))

    def reseeded(self, *occasion: object) -> "Workload":
        """Returns the same workload with other prompts, which no prefix cache has seen."""
        digest = hashlib.sha256(repr((self.seed, *occasion)).encode()).digest()
        return msgspec.structs.replace(self, seed=int.from_bytes(digest[:4]))

    def on(self, chips: int) -> "Workload":
        """Turns per-chip counts into totals for a server with this many chips."""
        if not self.per_chip:
            return self
        return msgspec.structs.replace(
            self,
            per_chip=False,
            num_prompts=self.num_prompts * chips,
            max_concurrency=self.max_concurrency and self.max_concurrency * chips,
            request_rate=self.request_rate and self.request_rate * chips,
        )


def check_sampling(temperature: float, top_p: float, top_k: int | None = None) -> None:
    if (top_p < 1 or top_k) and not temperature:
        name = "top_k" if top_k else "top_p"
        raise ValueError(f"{name} does nothing at temperature 0; set the temperature too")
