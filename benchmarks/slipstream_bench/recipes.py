"""A recipe names all that a figure depends on: the model, the servers and their flags, the work."""

import contextlib
import dataclasses
import datetime
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import click
import msgspec
from msgspec import Meta, Struct

from slipstream_bench.load.workload import (
    Count,
    Positive,
    Share,
    Temperature,
    Workload,
    check_sampling,
)
from slipstream_engine.checkpoints.folder import read_text
from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_engine.planning.hardware import find_hardware
from slipstream_server.environment import CHECKOUT
from slipstream_server.flags import engine_flags, running_flags, source_flags, text_flags

RECIPES = CHECKOUT / "benchmarks/recipes"

Flags = dict[str, Any]  # Of `slipstream serve`, with _ for -.
Counts = Annotated[tuple[Count, ...], Meta(min_length=1)]
Options = TypeVar("Options", EngineOptions, SourceOptions)
T = TypeVar("T")


class _Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Server(_Table, frozen=True, kw_only=True):
    serve: Flags = {}
    peer: Literal["llama.cpp", "vllm"] | None = None
    flags: str = ""  # A peer's.
    environment: dict[str, str] = {}
    waiting_ms: Positive | None = None  # Ours, over executors that only wait this long a step.

    def __post_init__(self) -> None:
        if self.flags and not self.peer:
            raise ValueError("`flags` are a peer's; give Slipstream's under `serve`")


class StepGrid(_Table, frozen=True, kw_only=True):
    batch_sizes: Counts = (1, 4, 16, 64)
    context_lens: Counts = (128, 1024)
    prefill_lens: Counts = (64, 128, 512)
    prefill_context_lens: tuple[Annotated[int, Meta(ge=0)], ...] = (0, 512)
    repeats: Count = 7
    temperature: Temperature = 0.0
    top_p: Share = 1.0

    def __post_init__(self) -> None:
        check_sampling(self.temperature, self.top_p)


class Quality(_Table, frozen=True, kw_only=True):
    text: str
    window: Annotated[int, Meta(ge=4)] = 1024


class Published(_Table, frozen=True, kw_only=True):
    by: str
    date: datetime.date
    batch_size: Count
    tokens_per_second: Positive
    remark: str = ""


class Recipe(_Table, frozen=True, kw_only=True):
    name: str = ""  # Its file's.
    title: str = ""  # Recipes with the same title share a section of summary.md.
    about: str = ""
    model: str
    hardware: str = "cpu"
    rounds: Count = 1
    serve: Flags = {}
    servers: Annotated[dict[str, Server], Meta(min_length=1)] = msgspec.field(
        default_factory=lambda: {"Slipstream": Server()}
    )
    workloads: dict[str, Workload] = {}
    steps: StepGrid | None = None
    quality: Quality | None = None
    published: Published | None = None

    @property
    def on_tpu(self) -> bool:
        return self.hardware not in ("cpu", "gpu")

    @property
    def engines(self) -> dict[str, Flags]:
        """By label, all the flags of each server that is our own engine."""
        own = {name: x for name, x in self.servers.items() if not (x.peer or x.waiting_ms)}
        return {name: self.flags_of(server) for name, server in own.items()}

    def flags_of(self, server: Server) -> Flags:
        return {"device": "tpu" if self.on_tpu else self.hardware} | self.serve | server.serve


@click.command()
@source_flags
@text_flags
@engine_flags
@running_flags
def _serve() -> None:
    """The flags that a recipe may give."""


_FLAGS = {flag.name: flag for flag in _serve.params}


def options_from(kind: type[Options], flags: Flags) -> Options:
    names = {field.name for field in dataclasses.fields(kind)} & flags.keys()
    return kind(**{name: _flag_value(name, flags[name]) for name in names})


def as_arguments(flags: Flags) -> list[str]:
    words = []
    for name, value in flags.items():
        flag = name.replace("_", "-")
        words.append(
            f"--{'no-' * (not value)}{flag}" if type(value) is bool else f"--{flag}={value}"
        )
    return words


def all_recipes(folder: Path = RECIPES) -> list[Recipe]:
    if not (paths := sorted(folder.glob("*.toml"), key=lambda path: path.stem)):
        raise SetupError(f"there are no recipes in {folder}; they come with a checkout")
    return list(map(read_recipe, paths))


def find_recipe(name: str, folder: Path = RECIPES) -> Recipe:
    """By its file, or by its name in the folder."""
    for path in (Path(name), folder / f"{name}.toml"):
        if path.is_file():
            return read_recipe(path)
    known = ", ".join(sorted(path.stem for path in folder.glob("*.toml"))) or "none"
    raise SetupError(f"there is no recipe {name}; the named ones are {known}")


class _Fault(Exception):
    def __init__(self, keys: tuple[str, ...], cause: object) -> None:
        super().__init__(cause)
        self.keys = keys


def read_recipe(path: Path) -> Recipe:
    files = [path]
    content = _read_toml(path)
    try:
        while (base := content.pop("based_on", None)) is not None:
            file = (files[-1].parent / f"{base}").resolve()
            if not file.is_file() or file in files:
                raise _Fault(("based_on",), f"{base} is no file, or is based on this one")
            files.append(file)
            content = _merged(_read_toml(file), content)
        return _checked(content | {"name": path.stem})
    except _Fault as fault:
        found = ((_line_of(fault.keys, file), file) for file in files)
        (_, line), file = max(found, key=lambda each: each[0][0])
        raise SetupError(f"{file}, line {line}: {fault}") from fault


def _read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        cause, _, place = str(error).rpartition(" (at ")
        line = re.search(r"\d+", place) or [text.rstrip().count("\n") + 1]
        raise SetupError(f"{path}, line {line[0]}: this is not TOML: {cause}") from error
    # Files are named from the recipe's own folder.
    workloads = content.get("workloads")
    tables = [*workloads.values()] if isinstance(workloads, dict) else []
    for table, key in [(content.get("quality"), "text"), *((each, "dataset") for each in tables)]:
        if isinstance(table, dict) and isinstance(table.get(key), str):
            table[key] = str(path.parent / table[key])
    return content


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    both = (x for x in over if isinstance(base.get(x), dict) and isinstance(over[x], dict))
    return base | over | {key: _merged(base[key], over[key]) for key in both}


def _checked(content: dict[str, Any]) -> Recipe:
    # One by one, since msgspec would not say which entry of a table is at fault.
    for table, kind in (("servers", Server), ("workloads", Workload)):
        if isinstance(entries := content.get(table), dict):
            for name, entry in entries.items():
                _convert(entry, kind, (table, name))
    recipe = _convert(content, Recipe, ())
    if not (recipe.workloads or recipe.steps or recipe.quality):
        raise _Fault((), "it measures nothing: give [workloads.NAME], [steps] or [quality]")
    if recipe.published and not (recipe.on_tpu and recipe.workloads):
        raise _Fault(("published",), "a published row needs TPU `hardware` and a workload")
    if recipe.on_tpu:
        try:
            recipe = msgspec.structs.replace(recipe, hardware=find_hardware(recipe.hardware).name)
        except SetupError as error:
            cause = f"{str(error).removeprefix('--')}, cpu, gpu"
            raise _Fault(("hardware",), cause) from error
    own = {("servers", name, "serve"): server.serve for name, server in recipe.servers.items()}
    for keys, flags in ({("serve",): recipe.serve} | own).items():
        for name, value in flags.items():
            try:
                _flag_value(name, value)
            except click.ClickException as error:
                raise _Fault((*keys, name), f"{name}: {error.message}") from error
    named = {("workloads", name, "dataset"): x.dataset for name, x in recipe.workloads.items()}
    for place, file in (
        named | {("quality", "text"): recipe.quality and recipe.quality.text}
    ).items():
        if file and not Path(file).is_file():
            raise _Fault(place, f"there is no file {file}")
    return recipe


def _convert(content: Any, kind: type[T], keys: tuple[str, ...]) -> T:
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at ")
        keys += tuple(re.findall(r"\.(\w+)", place))
        where = f"{'.'.join(keys)}: " * bool(keys)
        unknown = tuple(re.findall(r"unknown field `(.*)`", cause))
        raise _Fault(keys + unknown, where + cause[0].lower() + cause[1:]) from error


def _flag_value(name: str, value: Any) -> Any:
    if name not in _FLAGS:
        raise click.UsageError("this is no flag of `slipstream serve` that a recipe may give")
    flag = _FLAGS[name]
    if (flag.type is click.BOOL) != (type(value) is bool):
        raise click.UsageError(f"it {'must' if flag.type is click.BOOL else 'cannot'} be a boolean")
    return flag.type.convert(str(value), flag, None)


def _line_of(keys: tuple[str, ...], path: Path) -> tuple[int, int]:
    """How many of the keys the file has, and the line by which it first has them. tomllib keeps
    no positions, so this reads ever longer starts of the file."""
    lines, best = read_text(path).split("\n"), (0, 1)
    for end in range(1, len(lines) + 1):
        with contextlib.suppress(tomllib.TOMLDecodeError):
            table, depth = tomllib.loads("\n".join(lines[:end])), 0
            while depth < len(keys) and isinstance(table, dict) and keys[depth] in table:
                table, depth = table[keys[depth]], depth + 1
            best = (depth, end) if depth > best[0] else best
    return best
