"""Train the variants of a grid one at a time, under one parent run."""

import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from meshrun.config.grid import NAMED, Vary, format_settings
from meshrun.config.overrides import Overrides
from meshrun.config.workspace import Workspace
from meshrun.errors import InputError, MeshrunError
from meshrun.files import remove
from meshrun.formats.comparable import BITS, common_measure
from meshrun.formats.record import Record
from meshrun.formats.run_folder import RunFolder
from meshrun.planning.detection import detect_hardware
from meshrun.planning.job import load
from meshrun.planning.plans import with_profile
from meshrun.progress import log
from meshrun.reports import tables
from meshrun.runs.lifecycle import reason_for
from meshrun.studies.parent_run import ParentRun
from meshrun.studies.tuning.search import plan_or_tune
from meshrun.studies.variants import Grid, Variant, expand
from meshrun.tracking import views
from meshrun.versioning.datasets import prepare

_REPORTS = ("report.html", "report.csv")
_MOST_COLUMNS = 8


class NothingFinishedError(MeshrunError):
    def __init__(self, result: dict[str, Any]) -> None:
        super().__init__(result)
        self.result = result
        if all(variant["status"] == "skipped" for variant in result["variants"]):
            self.exit_status = InputError.exit_status

    def __str__(self) -> str:
        return f"no variant finished.\n{tables.comparison(self.result)}"


class Comparison:
    """What `start_comparison` yields. `result` is complete once its block has ended."""

    def __init__(self, grid: Grid, family: ParentRun) -> None:  # a released argument's name
        self._grid, self._parent = grid, family
        self._outcomes: dict[str, dict[str, Any]] = {}
        self._records: list[Record] = []  # of the finished runs

    @property
    def result(self) -> dict[str, Any]:
        return self._parent.result

    @property
    def table(self) -> str:
        return tables.comparison(self._document())

    def run(self, variant: Variant) -> dict[str, Any]:
        """Train and evaluate `variant`. An error is recorded for the table, and then raised."""
        number = 1 + [each.name for each in self._grid.variants].index(variant.name)
        log.info("Variant %d of %d: %s", number, len(self._grid.variants), variant.name)
        run = None
        try:
            if variant.job is None:
                raise InputError(variant.obstacle)
            job, data = with_profile(variant.job)
            planned = plan_or_tune(job, self._grid.hardware, data)
            data = data or prepare(job.dataset)
            with self._parent.child(variant.name, planned, data) as run:
                run.train()
                run.evaluate()
                remove(run.folder.checkpoints)  # nothing resumes a variant
        except Exception as error:  # whatever it was, the others may still work
            status = "skipped" if run is None and isinstance(error, InputError) else "failed"
            reason = self._grid.job.without_origin(reason_for(error))
            self._outcomes[variant.name] = {"status": status, "reason": reason, "result": None}
            log.warning("%s %s: %s", variant.name, status, reason)
            if run is None:
                self._parent.refused(variant.name, variant.settings, reason)
            raise
        self._outcomes[variant.name] = {"status": "ok", "reason": None, "result": run.result}
        self._records.append(run.delivery.record)
        return run.result

    def _conclude(self) -> None:
        from meshrun.reports import digest, findings
        from meshrun.reports.page import write_report

        document, folder = self._document(), self._parent.folder.path
        rows = document["variants"]
        finished = [RunFolder(Path(row["result"]["run_dir"])) for row in rows if row["result"]]
        view = document["report"] = None
        if digests := list(map(digest.read_digest, finished)):
            absent = {row["name"]: row["reason"] for row in rows if not row["result"]}
            page, table = (folder / name for name in _REPORTS)
            document["report"] = write_report(digests, absent, page, table)["path"]
            keys = findings.differing(
                [Record.from_json(each["record"]).parameters() for each in digests]
            )
            # Show only the varied keys, as the rest follow from them; for named variants, all.
            varied = tuple(f"{key}." for key in [*self._grid.axes, "seed"])
            view = [key for key in keys if NAMED in self._grid.axes or f"{key}.".startswith(varied)]
            view = view[:_MOST_COLUMNS] + views.metrics_for(self._records)
        self._parent.conclude(document, "Variants", self.table, attached=_REPORTS, view=view)

    def _document(self) -> dict[str, Any]:
        grid = self._grid
        untried = {"status": "skipped", "reason": "it was not started.", "result": None}
        rows = [
            {"name": each.name, "settings": each.settings, **self._outcomes.get(each.name, untried)}
            for each in grid.variants
        ]
        groups = (rows[start : start + grid.seeds] for start in range(0, len(rows), grid.seeds))
        summary = [_summarise(group, grid) for group in groups]
        document = {"fixed": grid.fixed, "seeds": grid.seeds, "variants": rows, "summary": summary}
        return document | ({"notes": [note]} if (note := _note(self._records)) else {})


def _note(records: list[Record]) -> str | None:
    if not any(record.is_language_model for record in records):
        return None
    return {
        BITS: "The tokenizer or the context differs, so choose by the validation's bits a byte.",
        None: "These runs predict different tokens or data, so not all scores are comparable.",
    }.get(common_measure(records))


def _summarise(rows: list[dict[str, Any]], grid: Grid) -> dict[str, Any]:
    """`rows` are the seeds of one variant."""
    settings = {key: rows[0]["settings"][key] for key in grid.axes}
    results = [tables.figures_of(row["result"]) for row in rows if row["result"]]
    figures = {name: [each[name] for each in results if name in each] for name in tables.FIGURES}
    return {
        "name": format_settings(settings) or grid.job.name,
        "settings": settings,
        "status": next((row["status"] for row in rows if row["status"] != "ok"), "ok"),
        "runs": len(rows),
        "finished": len(results),
        "mean": {name: statistics.fmean(values) for name, values in figures.items() if values},
        "deviation": {name: statistics.stdev(v) for name, v in figures.items() if len(v) > 1},
    }


@contextmanager
def start_comparison(
    grid: Grid, *, tags: Mapping[str, str] = {}, on_tracked: Callable[[str], None] | None = None
) -> Iterator[Comparison]:
    """The parent run, in MLflow and under runs/. The keywords are those of `start_run`.

    It fails if no variant has finished by the end of the block.
    """
    parent = ParentRun(grid.job, grid.hardware, "compare", tags)
    comparison = Comparison(grid, parent)
    log.info("Unless a variant sets them, all have %s.", format_settings(grid.fixed))
    shared = {"dataset": grid.job.dataset.name, **grid.fixed}
    with parent.opened(shared | {"vary": grid.axes, "seeds": grid.seeds}, on_tracked):
        try:
            yield comparison
        finally:  # what has run is worth keeping, even after Ctrl-C
            comparison._conclude()
        if not any(variant["result"] for variant in parent.result["variants"]):
            raise NothingFinishedError(parent.result)


def compare(
    experiment: str,
    vary: Vary = None,
    *,
    seeds: int = 1,
    overrides: Overrides = None,
    workspace: Workspace | None = None,
) -> dict[str, Any]:
    """A whole comparison, without Prefect. Returns what `meshrun compare --json` prints."""
    grid = expand(load(experiment, overrides, workspace), detect_hardware(), vary, seeds)
    with start_comparison(grid) as comparison:
        for variant in grid.variants:
            with suppress(Exception):  # it is in the table
                comparison.run(variant)
    return comparison.result
