"""A training run: its record is written, and workers fill its folder."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from meshrun.config.workspace import Workspace
from meshrun.data.prepared import PreparedData
from meshrun.errors import InputError, MeshrunError
from meshrun.files import atomic, write_json
from meshrun.hardware.machine import Hardware
from meshrun.launch.environment import find_python
from meshrun.launch.local import run_worker
from meshrun.launch.memory import MemoryPeak
from meshrun.models.code import digests
from meshrun.pipeline.data import pinned
from meshrun.pipeline.job import Job
from meshrun.pipeline.lifecycle import check_free, claim, tracked
from meshrun.pipeline.narration import Narrator
from meshrun.pipeline.pretrained import fetch_weights
from meshrun.pipeline.provenance import describe_run
from meshrun.pipeline.result import write_result
from meshrun.pipeline.speed import speed_warnings
from meshrun.progress import log
from meshrun.reports.scores import class_scores
from meshrun.sharding.plan import Plan
from meshrun.tracking.delivery import Delivery
from meshrun.tracking.store import Store
from meshrun.training.run_folder import RunFolder


class Run:
    """What `start_run` yields. `result` is complete once its block has ended."""

    def __init__(
        self,
        workspace: Workspace,
        folder: RunFolder,
        data: PreparedData,
        delivery: Delivery,
        pretrained: Path | None = None,
    ) -> None:
        self.folder, self.delivery = folder, delivery
        self.result: dict[str, Any] = {}
        self._workspace, self._data, self._pretrained = workspace, data, pretrained

    def train(self) -> None:
        from meshrun.reports.classes import DATA_REPORTS, report_data

        if self.folder.events.last("compiled"):
            raise MeshrunError(f"{self.folder.path} has been trained in already. Start a new run.")
        log.info("Training in %s", self.folder.path)
        report_data(self._data, self.folder.path)
        self.folder.events.append("sampled", files=DATA_REPORTS)
        narrator, peak = Narrator(self.folder), MemoryPeak()

        def watch(process_id: int) -> None:
            narrator.catch_up()
            peak.sample(process_id)

        self.work("train", watch)
        warnings = speed_warnings(self._workspace, self.folder)
        for warning in warnings:
            log.warning("%s", warning)
        self.folder.events.append("measured", peak_memory_bytes=peak.bytes, warnings=warnings)

    def probe(self, nudge: int = 0) -> None:
        """Train for `meshrun verify`, which keeps what each layer computed, and no model."""
        self.work("probe", nudge=nudge)
        self.folder.events.append("probed")

    def evaluate(self) -> float:
        """Score the saved model on the test split, and return its accuracy."""
        from meshrun.reports import digest
        from meshrun.reports.classes import SCORE_REPORTS, report_scores
        from meshrun.reports.mistakes import REPORTS, report_mistakes

        scores = self.work("evaluate")
        report_mistakes(self.folder, self._data)
        with np.load(self.folder.predictions) as file:
            by_class = class_scores(file["label"], file["predicted"], self._data.classes)
        report_scores(by_class, self.folder.path)
        scores |= {"test_macro_f1": by_class["macro_f1"], "test_classes": by_class["classes"]}
        write_json(
            self.folder.path / digest.FILE, digest.make_digest(self.folder, self._data, **scores)
        )
        files = [*REPORTS, *SCORE_REPORTS, digest.FILE]
        self.folder.events.append("evaluated", **scores, files=files)
        log.info("Test accuracy: %.2f%%", 100 * scores["test_accuracy"])
        return float(scores["test_accuracy"])

    def work(self, job: str, watch: Callable[[int], None] = lambda _: None, **more: Any) -> Any:
        """One of the worker's jobs, on this run. No part of the public API."""
        record, workspace = self.folder.read_record(), self._workspace
        config = record["experiment"]
        paths: dict[str, Path | None] = {
            "run": self.folder.path,
            "data": self._data.folder,
            "cache": workspace.state("compiled"),
        }
        # A builder may read files that lie beside it. What it built needs only the run's copy.
        code = self.folder.code if job == "evaluate" else workspace.root
        if job != "evaluate":
            paths |= {"features": workspace.state("features"), "pretrained": self._pretrained}
        return run_worker(
            job,
            {name: path and str(path) for name, path in paths.items()} | more,
            engine=config["engine"],
            accelerator=config["accelerator"],
            python=find_python(config.get("python"), workspace.home),
            log=self.folder.worker_log,
            code=code if record.get("code") else None,
            cwd=workspace.root,
            watch=watch,
        )


@contextmanager
def start_run(
    job: Job,
    data: PreparedData,
    hardware: Hardware,
    plan: Plan,
    *,
    out: Path | None = None,
    tags: Mapping[str, str] = {},
    on_tracked: Callable[[str], None] | None = None,
    membership: Mapping[str, Any] = {},
) -> Iterator[Run]:
    """A new run, tracked in MLflow. It ends FINISHED, FAILED or KILLED, as the block does.

    `on_tracked` is called, from another thread, with the run's address once MLflow has it.
    `membership` is the `name` and `parent` of a run that belongs to a comparison.
    """
    from meshrun.reports.plan_picture import draw_plan

    store = Store(job.workspace)  # refuses a bad address while nothing is written yet
    for split in (name for name, count in data.manifest["splits"].items() if not count):
        raise InputError(f"data set {job.dataset.name}: its {split} split is empty. Add photos.")
    pretrained, code = fetch_weights(job, plan), job.code()
    record = describe_run(job, data, hardware, plan, tags) | dict(membership)
    record |= {"code": digests(code), "pretrained_sha256": pretrained and pretrained.stem}
    folder = RunFolder(Path(out).absolute() if out else job.workspace.runs / record["name"])
    check_free(folder.path)
    with claim(folder):
        check_free(folder.path)  # again, now that nobody else can take it
        write_json(folder.plan, plan.to_json())
        draw_plan(plan, folder.path / "plan.png")
        for name, content in code.items():
            with atomic(folder.code / name) as draft:
                draft.write_bytes(content)
        folder.events.path.touch()
        write_json(folder.record, record)
        with _tracked(job.workspace, store, folder, data, on_tracked, pretrained) as run:
            yield run


@contextmanager
def reopen_run(workspace: Workspace, folder: RunFolder, data: PreparedData) -> Iterator[Run]:
    """Go on with a run that another process began, as DVC's stages do."""
    if folder.read_record()["data"]["fingerprint"] != data.fingerprint:
        raise InputError(
            f"{folder.path} was trained on other data than {data.folder} now holds. "
            "Run `dvc repro` to train it again."
        )
    with claim(folder), _tracked(workspace, Store(workspace), folder, data) as run:
        yield run


@contextmanager
def _tracked(
    workspace: Workspace,
    store: Store,
    folder: RunFolder,
    data: PreparedData,
    on_tracked: Callable[[str], None] | None = None,
    pretrained: Path | None = None,
) -> Iterator[Run]:
    delivery = Delivery(store, folder)
    try:
        with tracked(folder, delivery, on_tracked), pinned(workspace, data) as kept:
            run = Run(workspace, folder, kept, delivery, pretrained)
            yield run
    finally:
        result = write_result(folder, delivery)
    run.result = result
