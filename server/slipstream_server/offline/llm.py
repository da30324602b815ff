"""The server's engine and service, called from Python."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, cast

from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_engine.platform import host
from slipstream_server.config.flags import build_options
from slipstream_server.config.options import ServerOptions
from slipstream_server.errors import InvalidRequest, ServiceError
from slipstream_server.launch.placement import assign_replicas
from slipstream_server.launch.replicas import Assignment
from slipstream_server.offline import arguments
from slipstream_server.offline.adapters import Choice, find_choices, list_choices
from slipstream_server.offline.background import BackgroundService
from slipstream_server.offline.batch import Batch
from slipstream_server.offline.in_process import InProcess
from slipstream_server.offline.opening import Restarts, open_processes, open_service, prepare_model
from slipstream_server.offline.progress import progress_bar
from slipstream_server.offline.results import Result
from slipstream_server.orchestrator.messages import Adapter
from slipstream_server.service.service import Service

Prompt = str | Iterable[int] | Mapping[str, Any]
Settings = Mapping[str, Any]
Conversation = Iterable[Mapping[str, Any]]
_Work = Callable[[Service, list[Adapter | None]], Coroutine[Any, Any, None]]
# In the caller's process, the devices and JAX's own settings decide these, and nothing restarts.
_ONLY_FOR_PROCESSES = {
    *("device", "compile_cache"),
    *("max_restarts", "start_timeout", "heartbeat_timeout"),
}


class LLM:
    """A loaded model. Several threads may share it.

    `model` and `options` are those of `slipstream serve`, such as `quantization="int8"`. It runs in
    processes of its own, or with `devices`, such as `jax.devices()`, on those in this process.

    A bad argument raises TypeError or ValueError, and any other failure RuntimeError. Whatever
    ends a running batch, Ctrl-C included, has the attribute `results`: the list that the call would
    have returned, with None for each answer that had not finished.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, devices: Any = None, **options: Any
    ) -> None:
        given = arguments.check_options(options)
        if devices is not None and (idle := given.keys() & _ONLY_FOR_PROCESSES):
            raise ValueError(f"{min(idle)} is for an LLM in processes of its own, without devices")
        source, engine = build_options(SourceOptions, given), build_options(EngineOptions, given)
        # A batch holds back its own prompts, so the queue need refuse none, and the caller may
        # make a batch of any size.
        unlimited = ("max_queued_requests", "max_request_tokens", "max_grammar_bytes")
        server = build_options(ServerOptions, given | dict.fromkeys(unlimited, sys.maxsize))
        self._restarts = restarts = Restarts(server.max_restarts)
        self._in_process = None if devices is None else InProcess()
        with _builtin_errors():
            found = prepare_model(os.fspath(model), source, engine, server)
            self._base = found.checkpoint
            if self._in_process:
                replicas = self._in_process.open(found, devices, source, engine, server, restarts)
            else:
                replicas = open_processes(found, _assign(self._base, engine), server, restarts)
            self._background = BackgroundService(open_service(found, server, replicas))
        weakref.finalize(self, self._background.close)  # It also runs at exit.

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Settings | Iterable[Settings] | None = None,
        *,
        use_tqdm: bool | None = None,
        lora_request: Choice | Sequence[Choice] = None,
        **settings: Any,
    ) -> list[Result]:
        """Continues one prompt or many, with no chat template.

        A prompt is a text, token ids in a list or in a JAX or NumPy array, `{"prompt": text}` or
        `{"prompt_token_ids": ids}`. Each row of a 2-D array is a prompt, padding and all.

        `settings` are the HTTP API's, such as `max_tokens`, `temperature` and `response_format`.
        `sampling_params` has settings that replace those: one mapping, or one for each prompt.
        There are `n` results for each prompt, in the prompts' order.

        `use_tqdm` says whether to draw a progress bar. By default, it is drawn on a terminal.

        `lora_request` picks a LoRA adapter, by its name in `lora_modules` or as a `LoRARequest`.
        A list has one for each prompt, with None for the base model.
        """
        with _builtin_errors():
            listed = arguments.list_prompts(prompts)
            each = arguments.list_settings(
                arguments.PromptSettings, sampling_params, settings, len(listed), "prompt"
            )
        batch = Batch(self._restarts, [own.checked.n for own in each])
        choices = list_choices(lora_request, len(listed))
        return self._run(
            batch, choices, use_tqdm, lambda service, x: batch.complete(service, listed, each, x)
        )

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Settings | Iterable[Settings] | None = None,
        *,
        use_tqdm: bool | None = None,
        lora_request: Choice | Sequence[Choice] = None,
        **settings: Any,
    ) -> list[Result]:
        """Answers one conversation or many, each a list of messages in OpenAI's shape.

        The other arguments and the results are as for `generate`. The settings also include the
        chat route's own, such as `tools`, `tool_choice` and `chat_template_kwargs`.
        """
        with _builtin_errors():
            listed = arguments.list_conversations(messages)
            each = arguments.list_settings(
                arguments.CommonSettings,
                sampling_params,
                settings,
                len(listed),
                "conversation",
                arguments.CHAT_KEYWORDS,
            )
        batch = Batch(self._restarts, [own.checked.n for own in each])
        choices = list_choices(lora_request, len(listed))
        return self._run(
            batch, choices, use_tqdm, lambda service, x: batch.converse(service, listed, each, x)
        )

    def update_weights(self, weights: Mapping[str, Any] | str | os.PathLike[str]) -> int:
        """Replaces some weights or all, and returns the new `weights_version`. It needs `devices`.

        `weights` maps Hugging Face's tensor names to JAX or NumPy arrays, or is a checkpoint's
        path. Running calls finish first, and later ones wait. A bad update changes nothing.
        After Ctrl-C, all of the update has been made or none, and `weights_version` says which.
        """
        with self._changing("update_weights") as replicas:
            return replicas.update_weights(weights)

    @property
    def weights_version(self) -> int:
        """The number of updates so far."""
        return self._in_process.version if self._in_process else 0

    def sleep(self) -> None:
        """Frees the KV cache's memory until `wake_up`. The weights stay, and may be updated."""
        with self._changing("sleep") as replicas:
            replicas.sleep()

    def wake_up(self) -> None:
        with self._changing("wake_up") as replicas:
            replicas.wake_up()

    def reset_prefix_cache(self) -> None:
        """`update_weights` and `sleep` do this themselves."""
        with self._changing("reset_prefix_cache") as replicas:
            replicas.reset_prefix_cache()

    def close(self) -> None:
        """Frees the model's memory and devices."""
        self._background.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _changing(self, method: str) -> Iterator[InProcess]:
        self._background.check_open()
        if not self._in_process:
            raise RuntimeError(f"{method} needs an LLM in this process: pass devices=jax.devices()")
        with _builtin_errors():
            yield self._in_process

    def _run(
        self, batch: Batch, choices: list[Choice], use_tqdm: bool | None, work: _Work
    ) -> list[Result]:
        if not isinstance(use_tqdm, bool | None):
            raise TypeError(f"use_tqdm must be True, False or None, not {use_tqdm!r:.60}")

        async def with_adapters(service: Service) -> None:
            await work(service, await find_choices(service, self._base, choices))

        hold = self._in_process.generating() if self._in_process else contextlib.nullcontext(0)
        try:
            self._background.check_open()
            with (
                _builtin_errors(),
                hold as batch.weights_version,
                progress_bar(len(choices), use_tqdm) as batch.on_answered,
            ):
                self._background.call(with_adapters)
        except BaseException as error:
            error.results = results = list(batch.results)  # type: ignore[attr-defined]
            if finished := len(results) - results.count(None):
                error.add_note(f"{finished} of {len(results)} answers are in this error's .results")
            raise
        return cast(list[Result], batch.results)


def _assign(checkpoint: Checkpoint, options: EngineOptions) -> list[Assignment]:
    if options.device in ("auto", "tpu") and host.holds_tpu():
        raise SetupError(
            "this process holds the TPU, so the model's own processes could not open it; "
            "pass devices=jax.devices() to run the model in this one"
        )
    return assign_replicas(checkpoint, options)


@contextlib.contextmanager
def _builtin_errors() -> Iterator[None]:
    """Converts our error classes, which are not public and so could not be caught by name."""
    try:
        yield
    except InvalidRequest as error:
        raise ValueError(str(error)) from None
    except (ServiceError, SetupError) as error:
        raise RuntimeError(str(error)) from None
