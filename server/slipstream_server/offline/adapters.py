"""The `lora_request` of a call: no adapter, one for all the prompts, or one for each."""

import os
from dataclasses import dataclass
from typing import Any

from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.errors import SetupError
from slipstream_server.errors import InvalidRequest
from slipstream_server.orchestrator.messages import Adapter
from slipstream_server.service.adapters import find_served, for_replica
from slipstream_server.service.service import Service


@dataclass(frozen=True)
class LoRARequest:
    """An adapter by its folder, hub name or gs:// URL. vLLM's class of this name works too.

    Each call reads the files, and knows an adapter by their content, so the id is not used.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]


Choice = str | LoRARequest | None  # A text is a name from `lora_modules`.


def list_choices(given: Any, count: int) -> list[Choice]:
    if not isinstance(given, list | tuple) or hasattr(given, "lora_path"):
        return [_choice(given)] * count
    if len(given) != count:
        raise ValueError(f"lora_request has {len(given)} entries for {count} prompts")
    return list(map(_choice, given))


def _choice(given: Any) -> Choice:
    if given is None or isinstance(given, str):
        return given
    try:
        return LoRARequest(str(given.lora_name), 0, os.fspath(given.lora_path))
    except (AttributeError, TypeError):
        raise TypeError(
            "lora_request must be a name from lora_modules, a LoRARequest(name, id, path), "
            f"or a list with one of those or None for each prompt, not {given!r:.60}"
        ) from None


async def find_choices(
    service: Service, base: Checkpoint, choices: list[Choice]
) -> list[Adapter | None]:
    found: dict[Choice, Adapter | None] = {}
    for choice in dict.fromkeys(choices):
        if choice and not service.limits.lora:
            raise InvalidRequest("lora_request needs an LLM that was made with enable_lora=True")
        if not isinstance(choice, LoRARequest):
            found[choice] = service.adapters.pick(choice)
            continue
        assert service.limits.lora
        name, path, rank = choice.lora_name, str(choice.lora_path), service.limits.lora.rank
        try:
            served = await service.threads.run(find_served, name, path, base, rank)
        except SetupError as error:
            raise InvalidRequest(f"lora_request {name}: {error}") from None
        found[choice] = for_replica(served)
    return [found[choice] for choice in choices]
