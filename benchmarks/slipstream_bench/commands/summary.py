"""The `reproduce` and `report` commands, which write summary.md."""

import fnmatch
import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from slipstream_bench.commands.reproduce import can_measure, measured, projected
from slipstream_bench.common import outputs
from slipstream_bench.common.outputs import OutputFile
from slipstream_bench.recipes.files import all_recipes, find_recipe
from slipstream_bench.recipes.schema import Recipe
from slipstream_bench.reports.listing import listing, listing_of_files, spreadsheet
from slipstream_bench.reports.summary import Folders, Summary
from slipstream_bench.results.files import (
    RESULTS,
    collect,
    encoded,
    ended_well,
    read_results,
    result_files,
)
from slipstream_bench.results.records import Result
from slipstream_engine.errors import SetupError
from slipstream_engine.platform import host
from slipstream_server.telemetry.environment import CHECKOUT

log = logging.getLogger(__name__)

_root_flag = click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder of summary.md and benchmarks/.  [default: the checkout]",
)


@click.command()
@click.argument("names", nargs=-1)
@click.option("--project", is_flag=True, help="Project, even where the chips are.")
@click.option(
    "--peers", type=click.Path(path_type=Path), default=".peers", help="From benchmarks/peers.sh."
)
@_root_flag
def reproduce(names: tuple[str, ...], project: bool, peers: Path, root: Path | None) -> None:
    """Run recipes, store their results, and write summary.md again.

    NAMES are recipes, patterns or files. With none, a TPU VM measures every recipe that it has the
    chips for. Any other machine measures the CPU's recipes, and projects the TPU's.

    \b
    Example:
      slipstream-bench reproduce cpu-steps 'v5e-table-gemma-2b-*'
    """
    folders, failed = Folders(root or CHECKOUT), []
    jobs = [
        (recipe, recipe.on_tpu and (project or not can_measure(recipe)))
        for recipe in _chosen(names, folders.recipes, project)
    ]
    has_summary = any(folders.recipes.glob("*.toml"))
    files = [OutputFile(folders.results(x, ".projected" * y), RESULTS) for x, y in jobs]
    outputs.make_folders(files)
    outputs.check(files + (folders.pages() if has_summary else []))
    for recipe, projects in jobs:
        log.info("%s %s", "Projecting" if projects else "Measuring", recipe.name)
        keep = functools.partial(_store, folders, recipe, ".projected" * projects)
        try:
            collect(projected(recipe) if projects else measured(recipe, peers), keep)
        except SetupError as error:  # The other recipes take hours, so they go on.
            log.warning("%s failed: %s", recipe.name, error)
            failed.append(recipe.name)
    if has_summary:
        _write(folders)
    if failed:
        raise SetupError(f"these recipes failed: {', '.join(failed)}")


@click.command(short_help="Write summary.md, or print stored results.")
@click.argument("files", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--csv", is_flag=True, help="Print every key of FILES as CSV.")
@click.option("--check", is_flag=True, help="Write nothing, and fail if summary.md is out of date.")
@_root_flag
def report(files: tuple[Path, ...], csv: bool, check: bool, root: Path | None) -> None:
    """Write summary.md and its plots from benchmarks/results, or print the results in FILES.

    \b
    Examples:
      slipstream-bench report
      slipstream-bench report --csv result.json
    """
    if (files and (check or root)) or (csv and not files):
        raise click.UsageError("--csv goes with FILES, and --check and --root without")
    folders = Folders(root or CHECKOUT)
    if files:
        by_file = [read_results(file) for path in files for file in result_files(path)]
        if not (results := [result for each in by_file for result in each]):
            raise SetupError(f"there are no results in {files[0]}")
        click.echo(spreadsheet(results) if csv else listing_of_files(by_file), nl=not csv)
    elif check:
        if not Summary(folders).is_written():
            raise SetupError(
                f"{folders.summary} or a plot is out of date; run `slipstream-bench report`"
            )
    else:
        _write(folders)


def _chosen(names: Sequence[str], folder: Path, project: bool) -> list[Recipe]:
    if not names:
        recipes = all_recipes(folder)
        if project:
            return [x for x in recipes if x.on_tpu]
        if host.tpu_chip_count():
            return [x for x in recipes if x.on_tpu and can_measure(x)]
        return [x for x in recipes if x.on_tpu or can_measure(x)]
    known = sorted(path.stem for path in folder.glob("*.toml"))
    matches = (each for name in names for each in fnmatch.filter(known, name) or [name])
    return [find_recipe(name, folder) for name in dict.fromkeys(matches)]


def _store(folders: Folders, recipe: Recipe, ending: str, results: list[Result]) -> None:
    """Saves a partial run beside the last complete result, so that it replaces nothing."""
    results = [
        msgspec.structs.replace(result, recipe=recipe.name, recipe_digest=recipe.digest)
        for result in results
    ]
    if not results:
        return
    whole = ended_well(results)
    path = folders.results(recipe, ending + ".partial" * (not whole))
    try:
        click.echo(f"{listing(results)}\n")
    finally:  # A closed pipe must not lose the file.
        (saved,) = outputs.save({OutputFile(path, RESULTS): lambda: encoded(results)}, whole=whole)
    log.info("Saved in %s", saved)


def _write(folders: Folders) -> None:
    Summary(folders).write()
    log.info("Wrote %s", folders.summary)
