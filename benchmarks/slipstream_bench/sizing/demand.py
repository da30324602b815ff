"""The load that is to be carried, as chats for the simulation and lengths for the closed form."""

import functools
import random
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from slipstream_bench.load.prompts import Conversation, Turn
from slipstream_bench.load.workload import Workload
from slipstream_bench.projection.project import prompts_in_ids
from slipstream_engine.planning.lengths import Lengths

_SAMPLE = 300  # The closed form reads this many chats.
_MOST_CHATS, _MOST_TOKENS = 6000, 8_000_000  # These bound the time that making the chats takes.
_WARM_UP_SECONDS = 1e5  # An idle replica costs the simulation nothing, so this can be ample.


@dataclass(frozen=True)
class Demand:
    workload: Workload
    chats: list[Conversation]
    prefix_caching: bool
    doubts: dict[str, str]
    headroom: float  # The extra share of the load that an offer must also carry.
    acceptance: float | None = None  # The chance that is assumed for a draft token.

    @classmethod
    def of(
        cls,
        workload: Workload,
        vocab_size: int,
        context: int,
        prefix_caching: bool,
        headroom: float,
        acceptance: float | None = None,
    ) -> "Demand":
        """A data set's prompts that do not fit the context are left out."""

        def with_chats(count: int) -> Demand:
            load = msgspec.structs.replace(workload, num_prompts=count)
            chats, _, doubts = prompts_in_ids(load, vocab_size, context)
            return cls(workload, chats, prefix_caching, doubts, headroom, acceptance)

        sample = with_chats(_SAMPLE)
        tokens = sum(x.prompt + x.output - x.cached for x in sample.requests)
        tokens += _SAMPLE * workload.prefix_len
        count = min(_MOST_CHATS, _SAMPLE * _MOST_TOKENS // tokens)
        return with_chats(count) if count > _SAMPLE else sample

    @property
    def is_rate(self) -> bool:
        return self.workload.request_rate is not None

    @property
    def load(self) -> float:
        """Chats a second, or clients."""
        return self.workload.request_rate or self.workload.max_concurrency or 0

    @property
    def peak(self) -> float:
        """The load with its headroom."""
        peak = self.load * (1 + self.headroom)
        return peak if self.is_rate else int(peak)

    @functools.cached_property
    def requests(self) -> list[Lengths]:
        """The lengths of the requests in a sample of the chats."""
        return [request for chat in self.chats[:_SAMPLE] for request in self._lengths(chat)]

    @property
    def requests_per_chat(self) -> float:
        return len(self.requests) / len(self.chats[:_SAMPLE])

    @functools.cached_property
    def output_per_chat(self) -> float:
        return statistics.fmean(sum(turn.output_len for turn in x.turns) for x in self.chats)

    @functools.cached_property
    def longest(self) -> int:
        """The most tokens that a request and its answer can have."""
        drawn = max(x.prompt + x.output for chat in self.chats for x in self._lengths(chat))
        load = self.workload
        if load.lengths != "lognormal":
            return drawn
        most_in, most_out, most = load.random_limits
        return max(drawn, load.prefix_len + min(most_in + most_out, most))

    @functools.cached_property
    def warm_up(self) -> list[Conversation]:
        """A request for each shared prefix, since a server under steady load has seen them all."""
        uses = Counter((tuple(map(int, x.system)), x.adapter) for x in self.chats if x.system)
        shared = [key for key, count in uses.items() if count > 1 or self.workload.prefix_len]
        return [Conversation(0, list(ids), (Turn([0], 1),), adapter=name) for ids, name in shared]

    def arrivals(self, count: int, load: float, seconds_per_chat: float) -> list[Conversation]:
        """Returns the first chats at a Poisson rate. Clients start one by one, as real ones do."""
        rng = random.Random(self.workload.shape_seed)
        rate = load if self.is_rate else load / seconds_per_chat
        count = min(count, len(self.chats))
        timed = count if self.is_rate else min(count, int(load))
        # Sorted uniform draws have exactly the mean rate, so no trial passes by a lucky draw.
        times = sorted(_WARM_UP_SECONDS + rng.uniform(0, timed / rate) for _ in range(timed))
        times += times[-1:] * (count - timed)
        return [chat._replace(due=due) for chat, due in zip(self.chats, times, strict=False)]

    def _lengths(self, chat: Conversation) -> Iterator[Lengths]:
        history = len(chat.system)
        shared = min(history, self.workload.prefix_len) * self.prefix_caching
        cached = shared
        for content, output in chat.turns:
            yield Lengths(history + len(content), output, cached, shared)
            history += len(content) + output
            cached = (history - 1) * self.prefix_caching
