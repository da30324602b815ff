"""A soak test: mixed requests to two replicas, with bursts, kills, freezes and a stuck log."""

import asyncio
import dataclasses
import itertools
import logging
import random
from collections import Counter
from typing import Any, NamedTuple

import aiohttp
import psutil
import uvloop

from slipstream_bench.load.generator import Target
from slipstream_bench.load.grpc_client import open_channel
from slipstream_bench.load.watch import running
from slipstream_bench.probes.metrics import await_metric, read_metrics
from slipstream_bench.probes.soak_client import EXPECTED_OUTCOMES, Question, SoakClient
from slipstream_bench.probes.soak_faults import UNREAD_COMPLETIONS, misbehaving, with_unread_log
from slipstream_bench.targets import servers
from slipstream_bench.targets.engines import EngineSpec
from slipstream_server.launch.front_ends import MODULE as FRONT_END
from slipstream_server.replica.process import MODULE as REPLICA

log = logging.getLogger(__name__)

_SLOTS, _QUEUE, _REPLICAS = 16, 8, 2
_CAPACITY = _REPLICAS * (_SLOTS + _QUEUE)
_PAGE, _PAGES, _LONG_ANSWER = 16, 24, 36
_SUBJECTS = ("The sea", "A clock", "My cat", "Rain", "Iron", "Music", "Bread", "Paris")
_WAVES = 20  # Each wave has 1,000 requests.
# A front end starts threads as it first needs them, and one can add 4% to its memory.
_WARM_UP_WAVES = 5
_LASTING = ("the front end", "a replica", "the supervisor")  # As `_footprints` lists them.
_MEMORY_SHARE = 0.05  # Growth up to this counts as flat.
_SPARE_FILES = 8  # A front end opens its sockets to the sandboxes only as it needs them.


class _Footprint(NamedTuple):
    megabytes: float
    files: int


def soak(engine: EngineSpec) -> tuple[float, dict[str, float]]:
    """Returns the number of faults, and the counts behind it."""
    config = engine.config
    page_bytes = _PAGE * sum(x.kv_heads * x.head_size for x in config.softmax_attention) * 2 * 4
    flags: dict[str, Any] = {
        "dtype": "float32",
        "quantization": "none",
        "data_parallel_size": _REPLICAS,
        "max_num_seqs": _SLOTS,
        "max_queued_requests": _QUEUE,
        "max_num_batched_tokens": 64,
        "max_prefill_beside_decodes": _PAGE,
        "max_model_len": 12 * _PAGE,
        "kv_cache_memory_bytes": _PAGES * page_bytes,
        "heartbeat_timeout": 5,
        "max_restarts": _WAVES,  # On a fast machine, the kills would look like a crash loop.
    }
    launch, address = engine.launch(**flags).with_grpc()
    with with_unread_log(launch) as unread, servers.started(unread, engine.label) as server:
        return uvloop.run(_run(server, address))


async def _run(server: Target, address: str) -> tuple[float, dict[str, float]]:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with (
        aiohttp.ClientSession(server.url, connector=connector) as session,
        open_channel(address) as channel,
    ):
        client = SoakClient(session, channel)
        texts = itertools.product(_SUBJECTS, ("is", "was never"))
        questions = [await client.learn(" ".join(text), False, _LONG_ANSWER) for text in texts]
        questions += [await client.learn(f"Describe: {x}", True, 8) for x in _SUBJECTS[:2]]
        # Shorter prompts can overtake this long one while it waits for pages.
        questions.append(await client.learn(", ".join(_SUBJECTS * 4), False, 8))
        return await _Soak(server, address, session, client, questions).run()


@dataclasses.dataclass
class _Soak:
    server: Target
    grpc_address: str
    session: aiohttp.ClientSession
    client: SoakClient
    questions: list[Question]
    outcomes: Counter[str] = dataclasses.field(default_factory=Counter)
    events: Counter[str] = dataclasses.field(default_factory=Counter)
    rng: random.Random = dataclasses.field(default_factory=lambda: random.Random(0))

    async def run(self) -> tuple[float, dict[str, float]]:
        """Compares memory and open files after the warm-up and after the last wave."""
        before = []
        for wave in range(_WAVES):
            harm = {2: "kills", 5: "freezes"}.get(wave % 6) if wave < _WAVES - 2 else None
            with misbehaving(self.server.url, self.grpc_address):
                await self._wave(harm)
            log.info("After %d requests: %s", self.outcomes.total(), dict(self.outcomes))
            if wave == _WARM_UP_WAVES - 1:
                before = await self._footprints()
        after, metrics = await self._footprints(), await read_metrics(self.session)
        pairs = list(zip(before, after, strict=True))
        finished = sum(self.outcomes[x] for x in ("answered", "near-tie", "odd input served"))
        # The server may have finished a request whose client had hung up.
        unseen = metrics["finished"] - len(self.questions) - finished
        most_unseen = self.outcomes["hung up"] + _WAVES * UNREAD_COMPLETIONS
        checks = {
            "pages are held": metrics["kv_cache_usage_ratio"] > 0,
            "memory grew": any(y.megabytes > (1 + _MEMORY_SHARE) * x.megabytes for x, y in pairs),
            "files leaked": any(y.files > x.files + _SPARE_FILES for x, y in pairs),
            "nothing was moved": not metrics["requests_moved_total"],
            "few were answered": finished < 1000 * _WAVES / 5,
            "nothing was preempted": not self.events["preemptions"],
            "the server counts other endings": not 0 <= unseen <= most_unseen,
            "the log never filled": not metrics["log_lines_dropped_total"],
        }
        faults = {
            name: count for name, count in self.outcomes.items() if name not in EXPECTED_OUTCOMES
        }
        faults |= {name: 1 for name, failed in checks.items() if failed}
        return sum(faults.values()), {
            "requests": self.outcomes.total(),
            **{name: self.outcomes[name] for name in EXPECTED_OUTCOMES},
            **faults,
            **self.events,
            "moved": metrics["requests_moved_total"],
            **{
                f"{name}'s growth, %": 100 * (y.megabytes / x.megabytes - 1)
                for name, (x, y) in zip(_LASTING, pairs, strict=True)
            },
            "the front end at the end, MB": after[0].megabytes,
            "most growth in open files": max(y.files - x.files for x, y in pairs),
        }

    async def _wave(self, harm: str | None) -> None:
        """Sends steady work, long answers that outgrow the cache, and a tenfold burst."""
        burst, long = 10 * _CAPACITY, _CAPACITY * 2 // 3
        steady = asyncio.create_task(self._send(1000 - burst - long, _CAPACITY * 2 // 3, 4))
        if harm:
            await asyncio.sleep(1)
            await self._await_metric("replica_up", _REPLICAS)
            # The oldest replica is never harmed, so that a leak would show in it.
            victim = running(self.server.pid, REPLICA)[-1]
            victim.kill() if harm == "kills" else victim.suspend()
            self.events[harm] += 1
        await steady
        # A restarted replica counts from zero, so read the preemptions only after its restart.
        restarts = self.events["kills"] + self.events["freezes"]
        await self._await_metric("replica_restarts_total", restarts)
        earlier = (await read_metrics(self.session))["preemptions_total"]
        await self._send(long, long, _LONG_ANSWER, at_least=_LONG_ANSWER)
        await self._send(burst, burst, 4)
        later = (await read_metrics(self.session))["preemptions_total"]
        self.events["preemptions"] += int(later - earlier)

    async def _send(self, count: int, clients: int, tokens: int, at_least: int = 1) -> None:
        turns = iter(range(count))

        async def client() -> None:
            for _ in turns:
                question = self.rng.choice(self.questions)
                length = self.rng.randint(at_least, tokens)
                self.outcomes[outcome := await self.client.ask(self.rng, question, length)] += 1
                if outcome == "refused" and clients < count:
                    await asyncio.sleep(0.2)  # Otherwise refusals would use up all the requests.

        await asyncio.gather(*(client() for _ in range(clients)))

    async def _footprints(self) -> list[_Footprint]:
        for gauge in ("requests_running", "requests_waiting", "outstanding_tokens"):
            await self._await_metric(gauge, 0)
        await asyncio.sleep(1)  # Let the last connections close.
        lasting = [running(self.server.pid, module)[0] for module in (FRONT_END, REPLICA)]
        lasting.append(psutil.Process(self.server.pid))
        return [_Footprint(each.memory_info().rss / 1e6, each.num_fds()) for each in lasting]

    async def _await_metric(self, name: str, value: int) -> None:
        if not await await_metric(self.session, name, value):
            self.outcomes[f"{name} never came to {value}"] += 1
