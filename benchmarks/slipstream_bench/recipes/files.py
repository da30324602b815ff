"""Finds and reads recipes, and refuses a bad one with its file and line."""

import contextlib
import hashlib
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from slipstream_bench.common.user_files import read_user_text
from slipstream_bench.load.workload import Workload
from slipstream_bench.recipes.schema import Recipe, Server, flag_value
from slipstream_engine.errors import SetupError
from slipstream_engine.planning.hardware import find_hardware
from slipstream_server.telemetry.environment import CHECKOUT

RECIPES = CHECKOUT / "benchmarks/recipes"

T = TypeVar("T")

_ONLY_SHOWN = ("title", "position", "about", "plot", "published", "back_test")


def all_recipes(folder: Path = RECIPES) -> list[Recipe]:
    if not (paths := sorted(folder.glob("*.toml"), key=lambda path: path.stem)):
        raise SetupError(f"there are no recipes in {folder}; they come with a checkout")
    return list(map(read_recipe, paths))


def find_recipe(name: str, folder: Path = RECIPES) -> Recipe:
    """`name` is a path, or the name of a recipe in the folder."""
    for path in (Path(name), folder / f"{name}.toml"):
        if path.is_file():
            return read_recipe(path)
    known = ", ".join(sorted(path.stem for path in folder.glob("*.toml"))) or "none"
    raise SetupError(f"there is no recipe {name}; the named ones are {known}")


class _RecipeError(Exception):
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
                raise _RecipeError(("based_on",), f"{base} is no file, or is based on this one")
            files.append(file)
            content = _merged(_read_toml(file), content)
        known = {"name": path.stem, "file": str(path), "digest": _digest(content)}
        return _checked(content | known)
    except _RecipeError as fault:
        found = ((_line_of(fault.keys, file), file) for file in files)
        (_, line), file = max(found, key=lambda each: each[0][0])
        raise SetupError(f"{file}, line {line}: {fault}") from fault


def _read_toml(path: Path) -> dict[str, Any]:
    text = read_user_text(path)
    try:
        content = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        cause, _, place = str(error).rpartition(" (at ")
        line = re.search(r"\d+", place) or [text.rstrip().count("\n") + 1]
        raise SetupError(f"{path}, line {line[0]}: this is not TOML: {cause}") from error
    # Paths are relative to the recipe's own folder.
    workloads = content.get("workloads")
    tables = [*workloads.values()] if isinstance(workloads, dict) else []
    for table in tables:
        if isinstance(table, dict) and "output_len" in table:  # It overrides a data set's lengths.
            table.setdefault("own_output_lens", False)
    for table, key in [(content.get("quality"), "text"), *((each, "dataset") for each in tables)]:
        if isinstance(table, dict) and isinstance(table.get(key), str):
            table[key] = str(path.parent / table[key])
    return content


def _digest(content: dict[str, Any]) -> str:
    def portable(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: portable(inner, name) for name, inner in value.items()}
        return Path(str(value)).name if key in ("dataset", "text") else value

    measured = {x: y for x, y in content.items() if x not in _ONLY_SHOWN}
    return hashlib.sha256(msgspec.json.encode(portable(measured), order="sorted")).hexdigest()[:12]


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    both = (x for x in over if isinstance(base.get(x), dict) and isinstance(over[x], dict))
    return base | over | {key: _merged(base[key], over[key]) for key in both}


def _checked(content: dict[str, Any]) -> Recipe:
    # Convert the entries one by one, since msgspec's error would not name the faulty entry.
    for table, kind in (("servers", Server), ("workloads", Workload)):
        if isinstance(entries := content.get(table), dict):
            for name, entry in entries.items():
                _convert(entry, kind, (table, name))
    recipe = _convert(content, Recipe, ())
    if not (recipe.workloads or recipe.steps or recipe.quality or recipe.probes):
        tables = "[workloads.NAME], [steps], [quality] or [probes]"
        raise _RecipeError((), f"it measures nothing: give {tables}")
    if recipe.probes and (recipe.hardware != "cpu" or not recipe.engines):
        raise _RecipeError(("probes",), "probes need a server of ours, on the CPU")
    plain = {name for name, server in recipe.servers.items() if not _drafts(recipe, server)}
    for name, server in recipe.servers.items():
        if server.plain is not None and server.plain not in plain:
            cause = f"{server.plain} is not one of the recipe's servers without a drafter"
            raise _RecipeError(("servers", name, "plain"), cause)
        if server.acceptance is not None and (name in plain or not recipe.on_tpu):
            cause = "an acceptance is only for the projection of a drafter on TPU `hardware`"
            raise _RecipeError(("servers", name, "acceptance"), cause)
        has_lora = name in recipe.engines and recipe.flags_of(server).get("enable_lora")
        only_loads = not (recipe.steps or recipe.quality or recipe.probes)
        if server.random_adapters and not (has_lora and only_loads):
            cause = "`random_adapters` needs `enable_lora`, and a recipe with nothing but workloads"
            raise _RecipeError(("servers", name, "random_adapters"), cause)
    if recipe.published and not (recipe.on_tpu and recipe.workloads):
        raise _RecipeError(("published",), "a published row needs TPU `hardware` and a workload")
    if test := recipe.back_test:
        wanted = len(recipe.steps.sizes) if recipe.steps else 0, len(recipe.workloads)
        if not recipe.on_tpu or wanted != (len(test.ms), bool(test.tokens_per_second)):
            cause = "TPU `hardware`, `ms` for each step, and `tokens_per_second` for one workload"
            raise _RecipeError(("back_test",), f"a back-test needs {cause}")
    if recipe.on_tpu:
        try:
            recipe = msgspec.structs.replace(recipe, hardware=find_hardware(recipe.hardware).name)
        except SetupError as error:
            cause = f"{str(error).removeprefix('--')}, cpu, gpu"
            raise _RecipeError(("hardware",), cause) from error
    own = {("servers", name, "serve"): server.serve for name, server in recipe.servers.items()}
    for keys, flags in ({("serve",): recipe.serve} | own).items():
        for name, value in flags.items():
            try:
                flag_value(name, value)
            except click.ClickException as error:
                raise _RecipeError((*keys, name), f"{name}: {error.message}") from error
    named: dict[tuple[str, ...], str | None]
    named = {("workloads", name, "dataset"): x.dataset for name, x in recipe.workloads.items()}
    named[("quality", "text")] = recipe.quality.text if recipe.quality else None
    for place, file in named.items():
        if file and not Path(file).is_file():
            raise _RecipeError(place, f"there is no file {file}")
    return recipe


def _drafts(recipe: Recipe, server: Server) -> bool:
    is_configured = not server.peer and "speculative_config" in recipe.flags_of(server)
    return is_configured or bool(server.plain or server.draft_model)


def _convert(content: Any, kind: type[T], keys: tuple[str, ...]) -> T:
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at ")
        keys += tuple(re.findall(r"\.(\w+)", place))
        where = f"{'.'.join(keys)}: " * bool(keys)
        unknown = tuple(re.findall(r"unknown field `(.*)`", cause))
        raise _RecipeError(keys + unknown, where + cause[0].lower() + cause[1:]) from error


def _line_of(keys: tuple[str, ...], path: Path) -> tuple[int, int]:
    """Returns how many of the nested keys the file has, and the line that completes them. tomllib
    keeps no positions, so this parses ever longer prefixes of the file."""
    lines, best = read_user_text(path).split("\n"), (0, 1)
    for end in range(1, len(lines) + 1):
        with contextlib.suppress(tomllib.TOMLDecodeError):
            table, depth = tomllib.loads("\n".join(lines[:end])), 0
            while depth < len(keys) and isinstance(table, dict) and keys[depth] in table:
                table, depth = table[keys[depth]], depth + 1
            best = (depth, end) if depth > best[0] else best
    return best
