"""Makes summary.md from the recipes and their stored results."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from slipstream_bench.common import outputs
from slipstream_bench.common.outputs import OutputFile
from slipstream_bench.recipes.files import all_recipes
from slipstream_bench.recipes.schema import Recipe
from slipstream_bench.reports import engine_tables, plots
from slipstream_bench.reports.back_test import back_test_table
from slipstream_bench.reports.caveats import doubt_notes
from slipstream_bench.reports.load_tables import load_table
from slipstream_bench.reports.qualification import qualification_parts
from slipstream_bench.reports.tables import escape
from slipstream_bench.reports.tpu_tables import beside_published, tpu_entries, tpu_tables
from slipstream_bench.reports.words import grouped, machine_text, model_name
from slipstream_bench.results.files import read_results
from slipstream_bench.results.records import (
    LoadResult,
    ProbeResult,
    Projection,
    QualityResult,
    Result,
    StageResult,
    StepsResult,
    of_type,
)
from slipstream_engine.errors import SetupError

_OPENING = """\
# Speed

`slipstream-bench report` writes this page from the [recipes](benchmarks/recipes) and their stored \
[results](benchmarks/results). [docs/benchmarking.md](docs/benchmarking.md) defines the columns. \
Compare only within a table, since machines differ and drift.

| Kind of row | What it is |
| --- | --- |
| measured | A run of ours, on the machine that is named below its table |
| *projected* | *Arithmetic by [stated rules](docs/benchmarking.md#projections), and no run on \
that device* |
| published | Another project's own figure, which we have not run |"""
_PAGE = outputs.starts_with("a page that `report` wrote", _OPENING.partition(" from the")[0])


class Folders(NamedTuple):
    """The paths within a checkout, or within any folder that is laid out like one."""

    root: Path

    @property
    def summary(self) -> Path:
        return self.root / "summary.md"

    @property
    def recipes(self) -> Path:
        return self.root / "benchmarks/recipes"

    @property
    def qualifications(self) -> list[Path]:
        """The files of `qualify`, which belong to no recipe."""
        return sorted(self.root.glob("benchmarks/results/qualify/*.json"))

    def results(self, recipe: Recipe, ending: str = "") -> Path:
        """The results of a user's own recipe go beside it, so they never replace stored ones."""
        if (file := Path(recipe.file)).parent.resolve() != self.recipes.resolve():
            return file.with_name(f"{recipe.name}.result{ending}.json")
        return self.root / f"benchmarks/results/{recipe.name}{ending}.json"

    def plots(self, recipes: Sequence[Recipe]) -> dict[str, Path]:
        """Returns each title's path. Titles that give the same file name are numbered."""
        paths: dict[str, Path] = {}
        for title in dict.fromkeys(recipe.title for recipe in recipes if recipe.title):
            name = "-".join(re.findall(r"[a-z0-9]+", title.lower())) or "plot"
            names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
            choices = (self.root / f"benchmarks/plots/{each}.svg" for each in names)
            paths[title] = next(path for path in choices if path not in paths.values())
        return paths

    def pages(self) -> list[OutputFile]:
        """Returns summary.md, and the existing plots that writing it may replace."""
        paths = self.plots(all_recipes(self.recipes)).values()
        return [
            OutputFile(self.summary, _PAGE),
            *(OutputFile(x, plots.PLOT) for x in paths if x.exists()),
        ]


class Summary:
    def __init__(self, folders: Folders) -> None:
        self.plots: dict[Path, tuple[Callable[[], bytes], str]] = {}  # With its results' digest.
        self._folders = folders
        recipes = [recipe for recipe in all_recipes(folders.recipes) if recipe.title]
        self._plot_paths = folders.plots(recipes)
        self._results = {recipe.name: self._stored(recipe) for recipe in recipes}
        sections = grouped(sorted(recipes, key=lambda x: x.position), lambda x: x.title)
        parts = [part for section in sections for part in self._section(section)]
        self.text = "\n\n".join([_OPENING, *_qualifications(folders), *parts]) + "\n"

    def is_written(self) -> bool:
        def text_of(path: Path) -> str:
            return path.read_text("utf-8-sig", "replace") if path.exists() else ""

        drawn = all(digest in text_of(path) for path, (_, digest) in self.plots.items())
        return drawn and text_of(self._folders.summary) == self.text

    def write(self) -> None:
        contents = {OutputFile(path, plots.PLOT): draw for path, (draw, _) in self.plots.items()}
        outputs.make_folders(contents)
        contents[OutputFile(self._folders.summary, _PAGE)] = self.text.encode
        outputs.check(contents)
        outputs.save(contents)

    def _stored(self, recipe: Recipe) -> list[Result]:
        """A measurement takes the place of a projection."""
        paths = self._folders.results(recipe), self._folders.results(recipe, ".projected")
        path = next((path for path in paths if path.exists()), None)
        results = read_results(path) if path else []
        if any(result.partial for result in results):
            raise SetupError(f"{path} is partial; run `slipstream-bench reproduce {recipe.name}`")
        return results

    def _section(self, recipes: Sequence[Recipe]) -> Iterator[str]:
        results = [result for recipe in recipes for result in self._results[recipe.name]]
        yield f"## {escape(recipes[0].title)}"
        yield from dict.fromkeys(recipe.about.strip() for recipe in recipes if recipe.about)
        tables = list(self._tables(recipes, results))
        yield from tables[:1]
        if recipes[0].plot:
            yield from self._pictures(recipes, results)
        yield from tables[1:]
        # Where each recipe has a model of its own, a server's label does not tell them apart.
        by_model = len({x.model for x in recipes}) == len(recipes) > 1
        yield from doubt_notes(results, model_name if by_model else None)
        yield from _remarks(recipes)
        if results:
            yield " ".join(dict.fromkeys(_notes(results)))
        if missing := [recipe for recipe in recipes if not self._results[recipe.name]]:
            which = ", ".join(escape(x.name) for x in missing) if results else "this section"
            yield f"**We have no result for {which}, neither measured nor projected.**"
        for recipe in recipes:
            if any(x.recipe_digest != recipe.digest for x in self._results[recipe.name]):
                labels = {x.label for x in self._results[recipe.name]}
                new = [x for x in recipe.servers if recipe.workloads and x not in labels]
                lacks = f" That has no row for {' or '.join(new)}." * bool(new)
                changed = f"The recipe {recipe.name} has changed since its result was made.{lacks}"
                yield f"**{escape(changed)}**"
        names = [recipe.name for recipe in recipes]
        wanted = names[0] if len(names) == 1 else f"'{os.path.commonprefix(names)}*'"  # noqa: RUF071
        has_peers = any(x.peer for recipe in recipes for x in recipe.servers.values())
        yield f'```sh\nmake {"peers " * has_peers}bench ARGS="{wanted}"\n```'

    def _tables(self, recipes: Sequence[Recipe], results: Sequence[Result]) -> Iterator[str]:
        loads, projections = of_type(LoadResult, results), of_type(Projection, results)
        steps = engine_tables.step_table(of_type(StepsResult, results))
        shown, folded = [], {}
        if any(recipe.back_test for recipe in recipes):
            shown.append(back_test_table(recipes, self._results))
        elif recipes[0].on_tpu:
            shown += [*tpu_tables(tpu_entries(recipes, self._results)), steps]
            # For a recipe with a published row, only the first workload's breakdown is shown.
            others = {(x.name, y) for x in recipes if x.published for y in list(x.workloads)[1:]}
            main = [x for x in projections if (x.recipe, x.workload_name) not in others]
            folded["Where the time goes"] = engine_tables.time_table(main)
        else:
            shown.append(load_table(loads, interleaved=True))
            shown.append(engine_tables.projection_table(projections, loads))
            if loads:
                folded["The steps"] = steps
            else:
                shown.append(steps)
        shown.append(engine_tables.quality_table(of_type(QualityResult, results)))
        shown.append(engine_tables.probe_table(of_type(ProbeResult, results)))
        yield from (table.markdown() for table in shown if table.rows)
        for name, table in folded.items():
            if table.rows:
                yield f"<details><summary>{name}</summary>\n\n{table.markdown()}\n\n</details>"

    def _pictures(self, recipes: Sequence[Recipe], results: Sequence[Result]) -> Iterator[str]:
        loads, steps = of_type(LoadResult, results), of_type(StepsResult, results)
        path = self._plot_paths[recipes[0].title]
        pairs = beside_published(tpu_entries(recipes, self._results) if recipes[0].on_tpu else [])
        draw: Callable[[str], bytes]
        if pairs:
            draw, drawn = functools.partial(plots.plot_published, pairs, results), results
        elif steps:
            draw, drawn = functools.partial(plots.plot_steps, steps), steps
        elif len({x.label for x in loads}) > 1 and not recipes[0].on_tpu:
            draw, drawn = functools.partial(plots.plot_loads, loads), loads
        else:
            return
        self.plots[path] = functools.partial(draw, path.suffix), plots.digest(drawn)
        yield f"![A plot of these results]({path.relative_to(self._folders.root)})"


def _qualifications(folders: Folders) -> Iterator[str]:
    for path in folders.qualifications:
        if not of_type(StageResult, results := read_results(path)):
            raise SetupError(f"{path} is not a file of `slipstream-bench qualify`")
        yield f"## What [`qualify`](docs/deploy.md#qualify-the-chips) found: {escape(path.stem)}"
        yield from qualification_parts(results)


def _remarks(recipes: Sequence[Recipe]) -> Iterator[str]:
    for recipe in recipes:
        if recipe.published and recipe.published.remark:
            row = f"{recipe.model} on {recipe.hardware}: {recipe.published.remark}"
            yield f"† {escape(row)}"
    remarks = (escape(recipe.back_test.remark) for recipe in recipes if recipe.back_test)
    if sources := " ".join(dict.fromkeys(filter(None, remarks))):
        yield sources


def _notes(results: Sequence[Result]) -> Iterator[str]:
    def listed(words: Iterable[object]) -> str:
        return " and ".join(dict.fromkeys(map(str, words)))

    for alike in grouped(results, lambda x: machine_text(x.environment.machine)):
        places = [result.environment for result in alike]
        yield escape(
            f"Made on {listed(x.date for x in alike)} at {listed(x.commit for x in places)}, "
            f"with JAX {listed(x.packages.get('jax') for x in places)}, "
            f"on {machine_text(places[0].machine)}."
        )
    for result in results:
        if version := result.server.get("version"):
            yield escape(f"The peer is {version}.")
        if isinstance(result, StepsResult | Projection) and result.priced_by:
            yield escape(f"Steps are priced by {result.priced_by}.")
        if isinstance(result, StepsResult) and result.peaks:
            yield engine_tables.peaks_text(result.peaks)
    if projections := of_type(Projection, results):
        yield engine_tables.host_text(projections)
