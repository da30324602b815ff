"""A soak of many adapters over few slots, while they are loaded and unloaded and a replica dies."""

import asyncio
import dataclasses
import random
import secrets
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import uvloop

from slipstream_bench.load.watch import running
from slipstream_bench.probes.metrics import await_metric
from slipstream_bench.targets import servers
from slipstream_bench.targets.engines import EngineSpec
from slipstream_bench.targets.random_adapters import write_random_adapter
from slipstream_server.launch.front_ends import MODULE as FRONT_END
from slipstream_server.replica.process import MODULE as REPLICA

_ADAPTERS, _SLOTS, _RANK, _REPLICAS = 100, 4, 4, 2
_WAVES, _WARM_UP_WAVES, _KILL_WAVES = 10, 3, (4, 7)
_REQUESTS, _CLIENTS = 300, 24  # In each wave.
_PROMPT = list(range(100, 120))  # It fills a page, so a page of another adapter would show.
_MEMORY_SHARE = 0.05  # Growth up to this counts as flat.
_EXPECTED = ("answered", "unknown while unloaded", "lost with its replica", "loads", "unloads")

_Answer = tuple[float, ...]  # Logprobs, which on the C++ kernels do not depend on the batch.


def lora_soak(engine: EngineSpec) -> tuple[float, dict[str, float]]:
    """Returns the number of faults, and the counts behind it."""
    with tempfile.TemporaryDirectory(prefix="slipstream-adapters-") as root:
        folders = [Path(root, str(seed)) for seed in range(_ADAPTERS)]
        for seed, folder in enumerate(folders):
            write_random_adapter(folder, engine.config, _RANK, seed)
        launch = engine.launch(
            {"SLIPSTREAM_API_KEY": (key := secrets.token_hex())},
            enable_lora=True,
            max_loras=_SLOTS,
            max_lora_rank=_RANK,
            allowed_lora_paths=root,
            data_parallel_size=_REPLICAS,
            api_server_count=2,
            max_model_len=64,
            max_num_seqs=16,
            max_num_batched_tokens=64,
        )
        with servers.started(launch, engine.label) as server:
            assert server.pid
            return uvloop.run(_run(server.url, server.pid, key, folders))


async def _run(url: str, pid: int, key: str, folders: list[Path]) -> tuple[float, dict[str, float]]:
    # Each request has a new connection, and so may reach either front end.
    async with aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(force_close=True),
        headers={"Authorization": f"Bearer {key}"},
    ) as session:
        return await _Soak(session, pid, folders).run()


@dataclasses.dataclass
class _Soak:
    session: aiohttp.ClientSession
    pid: int
    folders: list[Path]
    answers: list[_Answer] = dataclasses.field(default_factory=list)  # By folder.
    # For each name, every folder that it has stood for, with None while it is unloaded. A change
    # is entered when it is sent, and counted in `settled` once the server has answered.
    history: dict[str, list[int | None]] = dataclasses.field(default_factory=dict)
    settled: Counter[str] = dataclasses.field(default_factory=Counter)
    outcomes: Counter[str] = dataclasses.field(default_factory=Counter)
    rng: random.Random = dataclasses.field(default_factory=lambda: random.Random(0))

    async def run(self) -> tuple[float, dict[str, float]]:
        for index in range(_ADAPTERS):
            self.history[name := f"adapter-{index}"] = [None]
            await self._change(name, index)
            self.answers.append(_logprobs((await self._complete(name))[1]))
        before: dict[str, float] = {}
        for wave in range(_WAVES):
            await self._wave(kills=wave in _KILL_WAVES)
            if wave == _WARM_UP_WAVES - 1:
                before = self._megabytes()
        growth = {name: 100 * (x / before[name] - 1) for name, x in self._megabytes().items()}
        checks = {
            "two adapters answer alike": len(set(self.answers)) < _ADAPTERS,
            "memory grew": max(growth.values()) > 100 * _MEMORY_SHARE,
            "few were answered": self.outcomes["answered"] < _WAVES * _REQUESTS / 2,
        }
        self.outcomes.update(name for name, failed in checks.items() if failed)
        faults = sum(count for name, count in self.outcomes.items() if name not in _EXPECTED)
        growths = {f"{name}'s growth, %": share for name, share in growth.items()}
        return faults, {**self.outcomes, "kills": len(_KILL_WAVES), **growths}

    async def _wave(self, *, kills: bool) -> None:
        turns = iter(range(_REQUESTS))

        async def client() -> None:
            for turn in turns:
                if kills and turn == _REQUESTS // 3:
                    # The oldest replica is never killed, so that a leak would show in it.
                    running(self.pid, REPLICA)[-1].kill()
                self.outcomes[await self._ask(may_be_lost=kills)] += 1

        clients = asyncio.gather(*(client() for _ in range(_CLIENTS)))
        while not clients.done():
            name = self._popular_name()
            unloads = self.history[name][-1] is not None and self.rng.random() < 0.2
            await self._change(name, None if unloads else self.rng.randrange(_ADAPTERS))
            await asyncio.wait([clients], timeout=0.3)
        clients.result()
        idle = {"replica_up": _REPLICAS, "requests_waiting": 0, "kv_cache_usage_ratio": 0}
        for name, value in idle.items():
            if not await await_metric(self.session, name, value):
                self.outcomes[f"{name} never came to {value}"] += 1

    def _popular_name(self) -> str:
        """A few names get half of the traffic, and so meet their own replacements."""
        return f"adapter-{self.rng.randrange(self.rng.choice([_SLOTS, _ADAPTERS]))}"

    async def _ask(self, *, may_be_lost: bool) -> str:
        earliest = self.settled[name := self._popular_name()]
        status, body = await self._complete(name)
        possible = self.history[name][earliest:]
        if status == 200:
            right = (self.answers[index] for index in possible if index is not None)
            return "answered" if _logprobs(body) in right else "wrong"
        if status == 404 and None in possible:
            return "unknown while unloaded"
        is_lost = may_be_lost and "has stopped serving" in body["error"]["message"]
        return "lost with its replica" if is_lost else f"error {status}"

    async def _complete(self, name: str) -> tuple[int, Any]:
        greedy = {"max_tokens": 3, "ignore_eos": True, "temperature": 0, "logprobs": 0}
        body = {"model": name, "prompt": _PROMPT, **greedy}
        async with self.session.post("/v1/completions", json=body) as response:
            return response.status, await response.json()

    async def _change(self, name: str, folder: int | None) -> None:
        self.history[name].append(folder)
        verb, body = "unload", dict[str, Any](lora_name=name)
        if folder is not None:
            verb = "load"
            body |= {"lora_path": str(self.folders[folder]), "load_inplace": True}
        async with self.session.post(f"/v1/{verb}_lora_adapter", json=body) as response:
            self.outcomes[f"{verb}s" if response.ok else f"{verb} error {response.status}"] += 1
        self.settled[name] += 1

    def _megabytes(self) -> dict[str, float]:
        lasting = {
            "a front end": running(self.pid, FRONT_END)[0],
            "a replica": running(self.pid, REPLICA)[0],
            "the supervisor": psutil.Process(self.pid),
        }
        return {name: each.memory_info().rss / 1e6 for name, each in lasting.items()}


def _logprobs(body: Any) -> _Answer:
    return tuple(body["choices"][0]["logprobs"]["token_logprobs"])
