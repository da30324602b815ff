"""Splits a command line or a YAML file into settings, in any of vLLM's spellings."""

import difflib
import itertools
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import yaml

from slipstream_server.cli.vllm.flags import OPPOSITES, SHORT, SWITCHES, VALUED
from slipstream_server.config.lora_flags import is_module

MODEL, CONFIG, NAMES = "--model", "--config", "--served-model-name"
_MODULES = "--lora-modules"
_GRAPH_SIZES = ("--cudagraph-capture-sizes", "--cuda-graph-sizes")


class Setting(NamedTuple):
    flag: str  # In full, with hyphens.
    value: str | bool  # A switch's --no- form is False.
    given: str  # How an error names it.


class Vocabulary:
    """The flags that one command knows, its own and vLLM's."""

    def __init__(self, options: Iterable[click.Option]) -> None:
        self.own = {max(x.opts, key=len): x for x in options}
        self._short = SHORT | {y: flag for flag, x in self.own.items() for y in x.opts}
        self._valued = {MODEL, *VALUED, *(flag for flag, x in self.own.items() if not x.is_flag)}
        # Each spelling of a switch, with the switch that it sets and whether it turns that on.
        self._switches = {flag: (flag, True) for flag in self.own.keys() - self._valued}
        for flag in [*SWITCHES, *(flag for flag, x in self.own.items() if x.secondary_opts)]:
            self._switches |= {flag: (flag, True), negated(flag): (flag, False)}
        for flag, ours in OPPOSITES.items():
            if ours in self.own:
                self._switches |= {flag: (ours, False), negated(flag): (ours, True)}

    def read(self, arguments: Iterable[str]) -> list[Setting]:
        """The settings that hold: a flag's last one, and none of a file's that a word overrides."""
        settings = self._read_words(arguments)
        _check_one_model(settings)
        if files := [str(x.value) for x in settings if x.flag == CONFIG]:
            if files[1:]:
                raise click.UsageError(f"{CONFIG} takes one file")
            given = {x.flag for x in settings}
            settings[:0] = [x for x in self._read_file(files[0]) if x.flag not in given]
        last = {x.flag: x for x in settings}
        return [x for x in settings if x is last[x.flag] or x.flag in (NAMES, _MODULES)]

    def _read_words(self, arguments: Iterable[str]) -> list[Setting]:
        """A word that is no flag's value is a setting of --model."""
        words, settings = deque(arguments), list[Setting]()
        parts: dict[str, dict[str, Any]] = {}  # Of JSON that is given as --flag.key value.
        while words:
            if (word := words.popleft()) == "--":
                settings += [Setting(MODEL, x, "MODEL") for x in words]
                break
            if not word.startswith("-"):
                settings.append(Setting(MODEL, word, "MODEL"))
                continue
            name, equals, value = re.sub(r"^-O(?=\w)", "-O=", word).partition("=")
            name, *keys = name.split(".")
            flag = self._find(name)
            if flag in self._switches:
                if equals or keys:
                    raise click.UsageError(f"{name} is a switch, and takes no value")
                settings.append(Setting(*self._switches[flag], name))
                continue
            if not equals:
                if not words or self._is_flag(words[0]):
                    raise click.UsageError(f"{name} needs a value")
                value = words.popleft()
            if keys:
                _set_nested(parts.setdefault(flag, {}), keys, value)
                continue
            settings.append(Setting(flag, value, name))
            while words and _takes_another(flag, words[0], is_joined=bool(equals)):
                settings.append(Setting(flag, words.popleft(), name))
        if both := parts.keys() & {x.flag for x in settings}:
            raise click.UsageError(f"give {min(both)} either whole or key by key, not both")
        return settings + [Setting(flag, json.dumps(x), flag) for flag, x in parts.items()]

    def _read_file(self, path: str) -> list[Setting]:
        content = _load_yaml(path)
        try:
            found = (self._entry(str(key), value, path) for key, value in content.items())
            return list(itertools.chain.from_iterable(found))
        except click.UsageError as error:
            raise click.UsageError(f"{CONFIG} {path}: {error.message}") from None

    def _entry(self, key: str, value: Any, path: str) -> Iterator[Setting]:
        flag, given = self._find(f"--{key.removeprefix('--')}"), f"{key} in {path}"
        if flag == CONFIG:
            raise click.UsageError("it cannot name another config")
        if flag in self._switches:
            if not isinstance(value, bool):
                raise click.UsageError(f"{key} must be true or false")
            switch, turns_on = self._switches[flag]
            yield Setting(switch, turns_on == value, given)
        elif isinstance(value, bool):
            raise click.UsageError(f"{key} needs a value, and is no switch")
        elif value is None:
            if flag == "--api-key":  # A template whose secret was missing must not open the server.
                raise click.UsageError(f"{key} is empty. To serve without a key, leave it out")
        elif isinstance(value, list) and flag in (NAMES, _MODULES):
            yield from (Setting(flag, _as_text(x), given) for x in value)
        elif isinstance(value, list):
            if flag == "--api-key" and len(value) > 1:
                raise click.UsageError(f"{key} takes one key, which all clients share")
            yield Setting(flag, ",".join(map(_as_text, value)), given)
        else:
            yield Setting(flag, _as_text(value), given)

    def _find(self, name: str) -> str:
        flag = self._short.get(name, name.replace("_", "-"))
        if flag in self._valued or flag in self._switches:
            return flag
        # Only a near miss is offered, since a flag that merely looks alike means something else.
        near = difflib.get_close_matches(flag, [*self._valued, *self._switches], 1, 0.85)
        advice = f"Did you mean {near[0]}?" if near else "--help lists the flags."
        raise click.UsageError(f"No such option: {name}. {advice}")

    def _is_flag(self, word: str) -> bool:
        """Other words that start with a hyphen are values, as -1 is and a key may be."""
        flag = self._short.get(name := word.partition("=")[0], name.replace("_", "-"))
        return flag in self._valued or flag in self._switches


def negated(switch: str) -> str:
    return f"--no-{switch.removeprefix('--')}"


def _check_one_model(settings: Sequence[Setting]) -> None:
    """The stray word is not quoted, since it may be a second key."""
    if strays := [at for at, x in enumerate(settings) if x.flag == MODEL][1:]:
        before = settings[strays[0] - 1]
        if before.flag == "--api-key":
            raise click.UsageError("--api-key takes one key, which all clients share")
        switch = ", which takes no value" * isinstance(before.value, bool)
        raise click.UsageError(
            f"there is a second MODEL, or an extra argument, after {before.given}{switch}"
        )


def _load_yaml(path: str) -> dict[Any, Any]:
    try:
        text = Path(path).expanduser().read_bytes()
        content, as_written = yaml.safe_load(text), yaml.load(text, yaml.BaseLoader)
    except OSError as error:
        raise click.UsageError(f"cannot read {CONFIG} {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        # The parser's message quotes the line, which may hold the API key.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise click.UsageError(f"{CONFIG} {path} is not valid YAML{where}") from None
    if not isinstance(content, dict):
        raise click.UsageError(f"{CONFIG} {path} must have lines such as `max-model-len: 8k`")
    return {key: _with_digits_kept(x, as_written.get(key, x)) for key, x in content.items()}


def _with_digits_kept(value: Any, as_written: Any) -> Any:
    """As numbers, the key 0123 would become 83, and the name 3.10 would become 3.1."""
    if isinstance(value, list) and isinstance(as_written, list):
        return list(map(_with_digits_kept, value, as_written))
    return as_written if type(value) in (int, float) else value


def _takes_another(flag: str, word: str, *, is_joined: bool) -> bool:
    if flag in _GRAPH_SIZES:
        return word.isdecimal()
    if flag == _MODULES:
        return is_module(word)
    return flag == NAMES and not is_joined and not word.startswith("-")


def _as_text(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)


def _set_nested(content: dict[str, Any], keys: list[str], text: str) -> None:
    for key in keys[:-1]:
        if not isinstance(content := content.setdefault(key, {}), dict):
            raise click.UsageError(f"the key {key} is given both a value and keys of its own")
    try:
        content[keys[-1]] = json.loads(text)
    except ValueError:
        content[keys[-1]] = text
