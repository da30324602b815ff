"""The syntax of --lora-modules and --allowed-lora-paths, and of an adapter's name."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import click
import msgspec

HUB = "hf://"
# A name goes into logs, URLs and a metric's label, where commas separate the names.
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.:/@+-]{0,199}"
_MODULE_START = rf"{_NAME}=|[{{\[]"


class LoraModule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None


def check_adapter_name(name: str) -> str:
    if not re.fullmatch(_NAME, name):
        raise ValueError(
            "an adapter's name must have 1 to 200 ASCII letters, digits or any of _.:/@+-, "
            "and start with a letter or a digit"
        )
    return name


class LoraModules(click.ParamType):  # type: ignore[type-arg]
    """One text may hold several, since a variable cannot be repeated."""

    name = "modules"

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return [rv]

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[LoraModule, ...]:
        try:
            return tuple(map(_module, _items(value))) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _items(text: str) -> Iterator[Any]:
    while text := text.strip():
        if text.startswith(("{", "[")):
            try:
                found, end = json.JSONDecoder().raw_decode(text)
            except ValueError as error:
                raise ValueError(f"it is not valid JSON: {error}") from None
            yield from found if isinstance(found, list) else [found]
        else:  # A path may have spaces.
            end = len(found := re.split(rf"\s+(?={_MODULE_START})", text, maxsplit=1)[0])
            yield found
        text = text[end:]


def _module(item: Any) -> LoraModule:
    if isinstance(item, str):
        name, _, path = item.partition("=")
        module = LoraModule(name, path)
    else:
        module = msgspec.convert(item, LoraModule)
    if not module.path:
        raise ValueError(f'{item!r} is neither NAME=PATH nor {{"name": NAME, "path": PATH}}')
    try:
        check_adapter_name(module.name)
    except ValueError as error:
        raise ValueError(f"{module.name!r}: {error}") from None
    return module


def is_module(word: str) -> bool:
    """Whether a word after --lora-modules is one more of them, and not MODEL or a flag."""
    return bool(re.match(_MODULE_START, word))


def parse_places(text: str) -> tuple[str, ...]:
    places = tuple(filter(None, map(str.strip, text.split(","))))
    for place in places:
        if not re.fullmatch(rf"gs://[\w.-]+(/[^%?#|]*)?|{HUB}[\w.-]+/?|[/~.].*", place):
            raise ValueError(
                f"{place!r} is not a folder that starts with / or ./, "
                f"gs://BUCKET/PREFIX or {HUB}OWNER"
            )
    return places
