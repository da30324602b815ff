"""What `deploy/tpu.sh up` checks on the user's machine, before a VM is billed.

Only what would also fail on the VM is an error. What cannot be known from here is named instead.
"""

import copy
import dataclasses
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_engine.planning.hardware import find_hardware
from slipstream_engine.sizes import format_bytes
from slipstream_server import worker
from slipstream_server.cli.serve import serve
from slipstream_server.config.caps import flag_of
from slipstream_server.config.flags import build_options
from slipstream_server.config.options import ServerOptions

if TYPE_CHECKING:
    from slipstream_engine.checkpoints.locate import Checkpoint

Result = TypeVar("Result")

# Google's "Storage options for Cloud TPU data" gives this size, and says that it cannot be changed.
_BOOT_DISK_BYTES = 100 * 2**30
# This is an estimate for the system, two releases of ours and the compiled programs.
_OTHER_FILES_BYTES = 15 * 2**30
# The hub's client may go on trying for many minutes.
_TIMEOUT_SECONDS = 90.0
_timed_out = threading.Event()  # It is set once a thread has been left reading.


class _Unknown(Exception):
    """A check that this machine cannot make, with the reason. It may still pass on the VM."""


# The command is hidden, since it exists only for tpu.sh to reach the parser and the planner.
@click.command(hidden=True)
@click.option("--type", "vm_type", required=True, help="The VM's accelerator type.")
@click.option("--new-vm", is_flag=True, help="The VM has only its boot disk, and only HF_TOKEN.")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def preflight(vm_type: str, new_vm: bool, arguments: tuple[str, ...]) -> None:
    """Check that a TPU VM could run `slipstream serve ARGUMENTS`."""
    checked, unchecked = _check(_parse(arguments), vm_type, new_vm=new_vm)
    click.echo(f"Checked: {'; '.join(checked)}.", err=True)
    if unchecked:
        click.echo(f"Not checked: {' '.join('; '.join(unchecked).split())}.", err=True)
    if _timed_out.is_set():
        os._exit(0)  # Python may abort if it shuts down while a thread is inside a C++ library.


def _parse(arguments: Sequence[str]) -> dict[str, Any]:
    """Parses as `serve` does, but ignores this machine's variables and files, as the VM will."""
    parameters = list(map(copy.copy, serve.params))
    for parameter in parameters:
        parameter.envvar = None
        if isinstance(parameter.type, click.Path):
            parameter.type = click.STRING
    parser = type(serve)("serve", params=parameters, add_help_option=False)
    return parser.make_context("serve", list(arguments)).params


def _check(flags: dict[str, Any], vm_type: str, *, new_vm: bool) -> tuple[list[str], list[str]]:
    """Gives what was checked, and what was not."""
    from slipstream_server.launch.adapters import check_lora_flags

    model, source = flags["model"], build_options(SourceOptions, flags)
    options = build_options(EngineOptions, flags)
    if options.device == "gpu":
        raise SetupError(f"--device gpu: a {vm_type} has no GPU")
    if options.device == "cpu" and options.tpu_kernels == "pallas":
        raise SetupError("--tpu-kernels pallas needs a TPU, and --device cpu leaves it unused")
    check_lora_flags(model, options, build_options(ServerOptions, flags))
    checked, unchecked = ["the flags"], []
    named = ["chat_template", "ssl_certfile", "ssl_keyfile", "profile_dir"]
    named += ["lora_modules", "allowed_lora_paths"]
    if _is_path(source.tokenizer):
        named.append("tokenizer")
        source = dataclasses.replace(source, tokenizer=None, skip_tokenizer_init=True)
    if paths := [flag_of(name) for name in named if flags[name]]:
        unchecked.append(f"{' and '.join(paths)}, which the VM will read")
    try:
        checkpoint = _find(model, source, options, new_vm=new_vm)
    except _Unknown as reason:
        _check_without_model(options, vm_type)
        return checked, [f"the model and whether it fits, since {reason}", *unchecked]

    try:
        _check_draft(checkpoint, options, new_vm=new_vm)
    except _Unknown as reason:
        unchecked.append(f"the draft model and whether it fits, since {reason}")
        options = dataclasses.replace(options, speculative_config=None)
    try:
        checked.append(_check_chips(checkpoint, options, vm_type))
    except _Unknown as reason:
        unchecked.append(f"whether the model fits, since {reason}")
    if checkpoint.on_hub:
        try:
            checked.append(_check_download(checkpoint, options, new_vm=new_vm))
        except _Unknown as reason:
            unchecked.append(f"whether the download fits the disk, since {reason}")
    return checked, unchecked


def _check_without_model(options: EngineOptions, vm_type: str) -> None:
    try:
        hardware = find_hardware(vm_type)
    except SetupError:
        return
    if options.device != "cpu":
        worker.check_options(options, hardware)


def _is_path(name: str | None) -> bool:
    """Whether the name is a local path, whose contents on the VM cannot be known from here."""
    if not name or name.startswith("gs://"):
        return False
    return name.startswith(("/", ".", "~")) or name.endswith((".json", ".model"))


def _find(
    model: str, source: SourceOptions, options: EngineOptions, *, new_vm: bool
) -> "Checkpoint":
    # These are imported late, so that --help is quick.
    from huggingface_hub import errors

    from slipstream_engine.checkpoints.locate import find_model
    from slipstream_server.service.model_text import check_tokenizer

    if path := next(filter(_is_path, (model, source.hf_config_path)), None):
        raise _Unknown(f"{path} is on the VM")
    try:
        checkpoint = _with_timeout(lambda: find_model(model, source, with_adapter=True))
    except SetupError as error:
        cause = error.__cause__
        if cause is None or isinstance(
            cause, errors.RevisionNotFoundError | errors.HFValidationError
        ):
            raise
        status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
        if status not in (401, 403) and not isinstance(cause, errors.RepositoryNotFoundError):
            raise _Unknown(f"this machine cannot read it ({error})") from error
        if new_vm or os.environ.get("HF_TOKEN"):  # The VM would have no better token.
            raise
        raise _Unknown("the hub does not show it here, though the VM may keep a token") from error
    if options.load_format != "dummy" and not checkpoint.skip_tokenizer_init:
        check_tokenizer(checkpoint, options)
    return checkpoint


def _check_draft(main: "Checkpoint", options: EngineOptions, *, new_vm: bool) -> None:
    from slipstream_server.service.draft_vocabulary import check_draft_model

    if (asked := options.speculative_config) and asked.draft_model:
        source = SourceOptions(revision=asked.revision, skip_tokenizer_init=True)
        _find(asked.draft_model, source, options, new_vm=new_vm)
        if not main.skip_tokenizer_init:  # Otherwise the tokenizer may be on the VM.
            check_draft_model(main, options, fetch=False)


def _check_chips(checkpoint: "Checkpoint", options: EngineOptions, vm_type: str) -> str:
    options = checkpoint.resolve(options)
    checkpoint.model_config()  # It refuses an unsupported model, whatever the hardware.
    if options.device == "cpu":
        raise _Unknown("--device cpu uses the VM's own memory")
    try:
        hardware = find_hardware(vm_type)
    except SetupError as error:
        raise _Unknown(f"the planner does not know a {vm_type}") from error
    try:
        layout = worker.plan(checkpoint, SourceOptions(), options, hardware, compiled=False).layout
    except SetupError as error:
        # The remedies are worded for `plan`, and tpu.sh has other names for the hardware.
        advice = str(error).replace("--hardware v5e-", "--type v5litepod-")
        raise SetupError(f"on a {vm_type}, {advice.replace('--hardware', '--type')}") from error
    shape = layout.shape(layout.replicas, layout.tensor_parallel_size)
    return f"{checkpoint.name} fits a {vm_type}, as {shape}"


def _check_download(checkpoint: "Checkpoint", options: EngineOptions, *, new_vm: bool) -> str:
    from slipstream_engine.checkpoints.fetching import weights_on_hub

    if not new_vm:
        raise _Unknown("the VM exists, and may have the files or another disk")
    # With random weights, the config still shows whether the VM will be let in.
    weights = [] if options.load_format == "dummy" else weights_on_hub(checkpoint)
    size = _size_on_hub(checkpoint, weights or ["config.json"])
    room = _BOOT_DISK_BYTES - _OTHER_FILES_BYTES
    if size > room:
        raise SetupError(
            f"{checkpoint.name} is a download of {format_bytes(size)}, and a new VM's disk has "
            f"room for about {format_bytes(room)}; `slipstream convert` it to a bucket and give "
            "the gs:// path, or add a data disk as docs/deploy.md says"
        )
    return f"its download of {format_bytes(size)} fits the disk"


def _size_on_hub(checkpoint: "Checkpoint", files: Sequence[str]) -> int:
    """Asks only for headers, and as the VM will: without this machine's login or cache."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    name, commit = checkpoint.name, Path(checkpoint.weights).name

    def size_of(file: str) -> int:
        url = hf_hub_url(name, file, revision=commit)
        try:
            size = get_hf_file_metadata(url, token=os.environ.get("HF_TOKEN") or False).size
        except errors.RepositoryNotFoundError as error:
            raise SetupError(
                f"{name} is gated or private, and the VM would have no token that opens it: set "
                "HF_TOKEN, or give --hf-token-file. This machine's own login is not sent"
            ) from error
        except errors.RemoteEntryNotFoundError as error:
            raise SetupError(
                f"{name} has no {file}; only safetensors weights can be loaded"
            ) from error
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            raise _Unknown(f"the hub gave no size ({first_line(error)})") from error
        if size is None:
            raise _Unknown(f"the hub gave no size for {file}")
        return size

    with ThreadPoolExecutor(8) as pool:
        return sum(pool.map(size_of, files))


def _with_timeout(read: Callable[[], Result]) -> Result:
    """Uses a daemon thread, because a pool's thread would delay the exit after a timeout."""
    outcome: Future[Result] = Future()

    def work() -> None:
        try:
            outcome.set_result(read())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        return outcome.result(_TIMEOUT_SECONDS)
    except TimeoutError as error:
        _timed_out.set()
        raise _Unknown(f"no answer came in {_TIMEOUT_SECONDS:.0f} s") from error
