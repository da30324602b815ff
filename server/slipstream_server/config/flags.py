"""Makes a click flag, with its SLIPSTREAM_ variable, from each field of an options class."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import click

from slipstream_engine import options as engine
from slipstream_engine.sizes import format_bytes
from slipstream_server.config.caps import Caps, flag_of
from slipstream_server.config.docstrings import documented_fields
from slipstream_server.config.options import ServiceOptions

Decorator = Callable[[Any], Any]
Options = TypeVar("Options")


def option_flags(*kinds: type, only: Collection[str] = ()) -> Decorator:
    """Gives a command the flags of these options classes, or just those that `only` names."""
    flags = [
        _flag(field, meaning)
        for kind in kinds
        for field, meaning in documented_fields(kind)
        if field.name in only or not only
    ]
    return flag_group(*flags)


def flags_by_name(*kinds: type, only: Collection[str] = ()) -> dict[str, click.Parameter]:
    """The same flags, to check values that do not come from a command line."""
    command = click.command()(option_flags(*kinds, only=only)(lambda: None))
    return {str(flag.name): flag for flag in command.params}


def llm_flags() -> dict[str, click.Parameter]:
    """The flags that the `LLM` class takes as arguments."""
    flags = flags_by_name(engine.SourceOptions, engine.EngineOptions, ServiceOptions)
    return flags | flags_by_name(Caps, only=["trust_control_tokens"])


def build_options(kind: type[Options], values: Mapping[str, Any]) -> Options:
    """Builds an options class from those of the values that name its fields."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in values.items() if name in names})


def flag_group(*flags: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return apply


def _flag(field: dataclasses.Field[Any], meaning: str) -> Decorator:
    kind, details = field.type, engine.Flag()
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    if get_origin(kind) is Annotated:
        kind, details = get_args(kind)
    name = flag_of(field.name)
    if kind is bool and not name.startswith("--no-"):
        name += f"/--no-{name.removeprefix('--')}"
    if field.name in engine.PlatformDefaults._fields:
        meaning += f" By default, {_platform_defaults(field.name)}."
    repeats = str(details.metavar).endswith(" ...")  # Each value is parsed into a tuple.
    return click.option(
        name,
        type=_click_type(kind, details),
        is_flag=kind is bool,
        multiple=repeats,
        callback=(lambda context, flag, parts: sum(parts, ())) if repeats else None,
        default=field.default,
        envvar=f"SLIPSTREAM_{field.name.upper()}",
        metavar=details.metavar,
        help=meaning,
    )


def _click_type(kind: Any, details: engine.Flag) -> Any:
    if isinstance(details.parse, click.ParamType):
        return details.parse
    if parse := details.parse:
        return _Parsed(parse)
    if get_origin(kind) is Literal:
        return click.Choice(get_args(kind))
    if kind is int and details.min is not None and details.max is None:
        return _Count(int(details.min), min_open=details.min_open)
    if details.min is not None or details.max is not None:
        numbers: Any = click.IntRange if kind is int else click.FloatRange
        return numbers(details.min, details.max, min_open=details.min_open)
    return kind


class _Parsed(click.ParamType):  # type: ignore[type-arg]
    name = "text"

    def __init__(self, parse: Callable[[str], object]) -> None:
        self._parse = parse

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return [rv]  # A value may have spaces.

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:  # Click converts the default too, which is not text.
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


class _Count(click.IntRange):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        count = engine.scaled(value) if isinstance(value, str) else None
        return super().convert(value if count is None else count, param, ctx)


def _platform_defaults(name: str) -> str:
    """Such as "64 on CPU, 256 on GPU and TPU"."""
    show = format_bytes if name.endswith("_bytes") else str
    platforms: dict[str, list[str]] = {}
    for platform, defaults in engine.PLATFORM_DEFAULTS.items():
        value = getattr(defaults, name)
        platforms.setdefault(show(value) if value else "no limit", []).append(platform.upper())
    return ", ".join(f"{value} on {' and '.join(names)}" for value, names in platforms.items())
