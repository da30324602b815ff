"""Loads and unloads adapters at run time, and follows the supervisor's list of them."""

import asyncio
from collections import deque
from collections.abc import Callable

from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.errors import SetupError
from slipstream_server.config.lora_flags import check_adapter_name
from slipstream_server.config.options import ServerOptions
from slipstream_server.errors import InvalidRequest, Unavailable, without_local_paths
from slipstream_server.processes import control
from slipstream_server.processes.control import ChangeAdapter, IfTaken, Refusal, ServedAdapter
from slipstream_server.service.adapter_places import allowed_source
from slipstream_server.service.adapters import find_served
from slipstream_server.service.service import Service
from slipstream_server.service.thread_pool import ThreadPool

LOADING_IS_OFF = (
    "loading adapters at run time is off; start the server with --enable-lora, "
    "--allowed-lora-paths and an API key"
)
_LONGEST_PATH = 2048


class AdapterLoader:
    """The files are read here, so that the supervisor reads nothing that a client chose."""

    def __init__(
        self,
        service: Service,
        base: Checkpoint,
        options: ServerOptions,
        tell_supervisor: Callable[[control.FromChild], None],
    ) -> None:
        self._service, self._adapters = service, service.adapters
        self._base, self._options, self._tell = base, options, tell_supervisor
        # Loads have their own threads, so that a slow bucket delays no other kind of request.
        self._threads = ThreadPool(refusal="too many adapters are being read")
        self._answers: deque[asyncio.Future[Refusal | None]] = deque()
        self._has_list = asyncio.Event()

    async def start(self) -> None:
        """Returns once this front end has the list."""
        self._tell(control.WatchAdapters())
        await self._has_list.wait()

    def receive(self, message: control.AdaptersChanged | control.AdapterAnswer) -> None:
        if isinstance(message, control.AdaptersChanged):
            self._adapters.update(message.changes)
            self._tell(control.AdaptersSeen(message.version))
            return self._has_list.set()
        if not message.refusal:  # The change stands even if its client has left.
            self._adapters.tell_replicas(message.old, message.new)
        if not (answer := self._answers.popleft()).cancelled():
            answer.set_result(message.refusal)

    async def load(self, name: str, path: str, if_taken: IfTaken) -> None:
        self._check_name(name)
        if not (0 < len(path) <= _LONGEST_PATH and path.isprintable()):
            raise InvalidRequest(
                f"lora_path must have 1 to {_LONGEST_PATH} printable characters", param="lora_path"
            )
        adapter = await self._threads.run(self._find, name, path)
        await self._commit(ChangeAdapter(name, adapter, if_taken))

    async def unload(self, name: str) -> None:
        self._check_name(name)
        await self._commit(ChangeAdapter(name, None))

    def _check_name(self, name: str) -> None:
        if name in self._service.model_names:
            raise InvalidRequest(f"{name!r} is the base model's name", param="lora_name")
        try:
            check_adapter_name(name)
        except ValueError as error:
            raise InvalidRequest(str(error), param="lora_name") from None

    def _find(self, name: str, path: str) -> ServedAdapter:
        source = allowed_source(path, self._options.allowed_lora_paths)
        lora = self._service.limits.lora
        assert lora
        try:
            return find_served(name, source, self._base, lora.rank)
        except SetupError as error:
            cause = without_local_paths(
                str(error).replace(f"adapter {source}:", f"adapter {name}:")
            )
            raise InvalidRequest(cause, param="lora_path", code="invalid_adapter") from None

    async def _commit(self, change: ChangeAdapter) -> None:
        if self._service.is_draining:
            raise Unavailable("the server is shutting down")
        self._answers.append(answer := asyncio.get_running_loop().create_future())
        self._tell(change)
        match await answer:
            case "taken":  # Controllers look in the message for "has already been loaded".
                raise InvalidRequest(
                    f"the adapter {change.name!r} has already been loaded; unload it first, "
                    "or over HTTP replace it with load_inplace",
                    param="lora_name",
                    code="adapter_exists",
                )
            case "unknown":
                raise InvalidRequest(
                    f"there is no adapter named {change.name!r}",
                    param="lora_name",
                    code="adapter_not_found",
                )
            case "full":
                raise self._options.exceeded("max_lora_modules", "one adapter too many")
