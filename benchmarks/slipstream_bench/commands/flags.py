"""The flags that several commands share."""

import math
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import click
import msgspec
from click.core import ParameterSource

from slipstream_bench.load.client import KEY_VARIABLE
from slipstream_bench.load.generator import Target
from slipstream_bench.load.workload import Api, Latency, Lengths, Workload
from slipstream_bench.recipes.files import find_recipe
from slipstream_bench.recipes.schema import Flags
from slipstream_bench.reports.plots import FORMATS
from slipstream_engine.errors import SetupError
from slipstream_server.config.flags import flag_group

T = TypeVar("T")

COUNT = click.IntRange(min=1)
_CLIENTS = 16
_DEFAULTS = msgspec.structs.asdict(Workload())


class Finite(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number", param, ctx)
        return number


POSITIVE = Finite(min=0, min_open=True)


def list_of(kind: Callable[[str], object]) -> Callable[[Any], tuple[Any, ...]]:
    def numbers(given: Any) -> tuple[Any, ...]:
        words = given.replace(",", " ").split() if isinstance(given, str) else given
        return tuple(map(kind, words))

    return numbers


def words_of(given: Sequence[str]) -> list[str]:
    """Splits the values of a flag that may be repeated, and may hold a list each time."""
    return " ".join(given).replace(",", " ").split()


class TakesAdapterNames(click.Group):
    """Lets several names follow one --lora-modules, as vLLM's benchmark does."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        flag, words = "--lora-modules", list[str]()
        for word in args:
            words += [flag, word] if words[-2:-1] == [flag] and word[:1] != "-" else [word]
        return super().parse_args(ctx, words)


def _limits(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, float]:
    limits: dict[str, float] = {}
    for word in words_of(given):
        name, _, milliseconds = word.lower().partition(":")  # type: ignore[assignment]
        if name not in get_args(Latency) or not milliseconds:
            raise click.BadParameter(f"{word!r} is not like ttft:500, tpot:50 or e2el:9000")
        limit = POSITIVE.convert(milliseconds, None, None)
        if limits.setdefault(name, limit) != limit:
            raise click.BadParameter(f"{name} cannot be both {limits[name]:g} and {limit:g} ms")
    return limits


def _key(given: str) -> str:
    if not re.fullmatch(r"[ -~]*", key := given.strip()):
        raise click.BadParameter("a key must be one line of printable ASCII")
    return key


def key_flag(meaning: str, *, multiple: bool = False) -> Callable[[Any], Any]:
    """Reads no other variable, since OPENAI_API_KEY and SLIPSTREAM_API_KEY may hold the key of
    another server than the one that is being measured."""
    return click.option(
        "--api-key",
        type=_key,
        envvar=KEY_VARIABLE,
        show_envvar=True,
        multiple=multiple,
        metavar="KEY",
        help=meaning,
    )


def _plot_format(_: click.Context, flag: click.Parameter, path: Path | None) -> Path | None:
    if path and flag.name == "plot" and path.suffix.lower() not in FORMATS:
        raise click.BadParameter(f"{path} must end in one of {', '.join(FORMATS)}")
    return path


def file_flag(name: str, meaning: str) -> Callable[[Any], Any]:
    kind = click.Path(dir_okay=False, path_type=Path)
    return click.option(name, type=kind, callback=_plot_format, help=meaning)


def _shape(name: str, kind: Any, meaning: str, **more: Any) -> Callable[[Any], Any]:
    default = _DEFAULTS[name.split("/")[0].removeprefix("--").replace("-", "_")]
    return click.option(name, type=kind, help=meaning, **{"default": default} | more)


out_flag = file_flag("--out", "Save the results as JSON.")
price_flag = click.option(
    "--price", type=Finite(min=0), help="The price of a chip-hour, for the cost per million tokens."
)
acceptance_flag = click.option(
    "--acceptance",
    type=Finite(0, 1),
    metavar="CHANCE",
    help="With --speculative-config: the chance to assume that a draft token is accepted.",
)
server_flags = flag_group(
    click.option("--chips", type=COUNT, help="For per-chip figures.  [default: as reported]"),
    click.option("--timeout", type=Finite(min=1), default=600, help="Seconds for each request."),
)
target_flags = flag_group(
    click.option(
        "--base-url",
        default="http://127.0.0.1:8000",
        help="With or without /v1, or grpc://HOST:PORT for JetStream's protocol.",
    ),
    key_flag("The key of that server."),
    click.option("--model", help="The model to ask for.  [default: the server's first]"),
    click.option("--label", help="The server's name in tables."),
    server_flags,
)
pace_flags = flag_group(
    click.option(
        "--max-concurrency",
        type=COUNT,
        help=f"Requests at once.  [default: {_CLIENTS}, or no limit with a rate]",
    ),
    _shape("--request-rate", click.FloatRange(min=0, min_open=True), "Poisson arrivals a second."),
    click.option("--all-at-once", is_flag=True, help="Send everything at the start."),
)
sampling_flags = flag_group(
    _shape("--temperature", Finite(min=0), "0 is greedy."),
    _shape("--top-p", Finite(0, 1, min_open=True), "Nucleus sampling. It needs a temperature."),
)


def workload_flags(command: Any, *, is_sent: bool = True) -> Any:
    """A workload that is not sent is projected, with the model's own tokenizer and one choice."""
    choices = _shape("--n", COUNT, "Choices in each request, as a trainer's rollouts have.")
    tokenizer = _shape("--tokenizer", str, "To measure a data set's texts with.", metavar="PATH")
    return flag_group(
        click.option("--recipe", help="Start from the workload of this recipe, or RECIPE:NAME."),
        _shape("--num-prompts", COUNT, "Requests in all, or chats."),
        _shape("--input-len", COUNT, "Random tokens in each prompt."),
        _shape("--output-len", COUNT, "Tokens in each answer. It overrides a data set's."),
        _shape("--lengths", click.Choice(get_args(Lengths)), "How both vary about those means."),
        _shape("--max-input-len", COUNT, "Bounds lognormal (1024) and data set prompts."),
        _shape("--max-output-len", COUNT, "Bounds lognormal (1024) and data set answers."),
        _shape("--max-total-len", click.IntRange(min=2), "Bounds their sum (lognormal: 2048)."),
        _shape("--prefix-len", click.IntRange(min=0), "Shared tokens before each prompt."),
        _shape("--num-prefixes", COUNT, "How many different prefixes there are."),
        _shape("--turns", COUNT, "Turns in each chat. A turn sends the history again."),
        *[choices] * is_sent,
        _shape(
            "--dataset",
            str,
            "Prompts, chats or a request log: .json, .jsonl, .csv, .txt.",
            metavar="FILE",
        ),
        *[tokenizer] * is_sent,
        click.option(
            "--lora-modules",
            multiple=True,
            callback=lambda _, __, given: words_of(given),
            metavar="NAME ...",
            help="Adapters on the server. Each chat asks for one of them, at random.",
        ),
        _shape("--api", click.Choice(get_args(Api)), "The route."),
        _shape("--ignore-eos/--no-ignore-eos", bool, "Force each answer to its full length."),
        sampling_flags,
        _shape("--top-k", click.IntRange(min=0), "0 keeps every token.  [default: the model's]"),
        _shape("--repetition-penalty", POSITIVE, "1 is none.  [default: the model's]"),
        click.option(
            "--goodput",
            multiple=True,
            callback=_limits,
            metavar="NAME:MS",
            help="Limits on each request, such as ttft:500,tpot:50,e2el:9000.",
        ),
        click.option("--seed", type=int, help="Seeds the prompts.  [default: new on every run]"),
        _shape("--shape-seed", int, "Seeds lengths, arrivals, adapters and a data set's choice."),
    )(command)


def was_given(name: str) -> bool:
    source = click.get_current_context().get_parameter_source(name)
    return source not in (None, ParameterSource.DEFAULT)


def was_typed(name: str) -> bool:
    """Unlike `was_given`, this ignores variables, which may be set for another command."""
    return click.get_current_context().get_parameter_source(name) == ParameterSource.COMMANDLINE


def take_target(flags: dict[str, Any]) -> Target:
    names = ("api_key", "model", "label", "chips", "timeout")
    return Target(url=flags.pop("base_url"), **{name: flags.pop(name) for name in names})


def take_workload(flags: dict[str, Any], defaults: Mapping[str, Any] = {}) -> Workload:
    """Builds a workload from its flags, and removes them. A recipe replaces `defaults`."""
    own = {name: flags.pop(name) for name in _DEFAULTS if name in flags}
    given = {name: value for name, value in own.items() if was_given(name)}
    recipe, at_once = flags.pop("recipe"), flags.pop("all_at_once", False)
    if at_once and (given.keys() & {"max_concurrency", "request_rate"}):
        raise click.UsageError("--all-at-once goes with neither a concurrency nor a rate")
    fields = msgspec.structs.asdict(_workload_of(recipe)) if recipe else dict(defaults)
    if at_once or "request_rate" in given:
        fields |= {"max_concurrency": None, "request_rate": None}
    elif not recipe:
        fields["max_concurrency"] = _CLIENTS
    if given.get("request_rate") == math.inf:  # This is how vLLM's tool says "all at once".
        given["request_rate"] = None
    if given.get("dataset") and "input_len" in given:
        raise click.UsageError("a data set has its own lengths; --max-input-len bounds them")
    if "output_len" in given:
        given["own_output_lens"] = False
    return checked(Workload, fields | {"seed": secrets.randbits(32)} | given)


def checked(kind: type[T], fields: dict[str, Any]) -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise click.UsageError(str(error).replace("`$.", "`")) from error


def given_only(flags: dict[str, Any]) -> Flags:
    return {name: value for name, value in flags.items() if was_given(name)}


def _workload_of(name: str) -> Workload:
    file, _, wanted = name.partition(":")
    workloads = find_recipe(file).workloads
    if len(workloads) == 1 and not wanted:
        return next(iter(workloads.values()))
    if wanted not in workloads:
        choices = ", ".join(f"{file}:{each}" for each in workloads) or "it has none"
        raise SetupError(f"--recipe must name one workload of {file}: {choices}")
    return workloads[wanted]
