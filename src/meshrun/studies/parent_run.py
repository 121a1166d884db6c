"""A parent run with a child for each variant: what all studies share."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshrun.files import atomic, write_json
from meshrun.formats.document import FORMAT
from meshrun.formats.events import Judged
from meshrun.formats.prepared import PreparedData
from meshrun.formats.record import Parent, Record
from meshrun.formats.run_folder import RunFolder
from meshrun.hardware.machine import Hardware
from meshrun.planning.job import Job
from meshrun.planning.plans import PlannedJob
from meshrun.runs.lifecycle import tracked
from meshrun.runs.locking import claim, close_if_dead, end_run
from meshrun.runs.provenance import describe_origin
from meshrun.runs.run import Run
from meshrun.runs.starting import open_run
from meshrun.tracking.delivery import Delivery
from meshrun.tracking.store import Store
from meshrun.tracking.uploader import Uploader


class ParentRun:
    def __init__(
        self,
        job: Job,
        hardware: Hardware,
        kind: str,
        tags: Mapping[str, str],
        resumes: Path | None = None,
    ) -> None:
        self._job, self._hardware, self._tags = job, hardware, dict(tags)
        self._store, self._resumes = Store(job.workspace), resumes
        record = describe_origin(job, f"{job.name}-{kind}", hardware, {"kind": kind, **tags})
        self.folder = RunFolder(resumes or job.workspace.runs / record.name)
        record = self.folder.read_record() if resumes else record
        self._record, self._kind, self._children, self._has_view = record, kind, 0, False
        self._link = Parent(id=record.id, name=record.name, created=record.created)
        self.result: dict[str, Any] = {}

    @contextmanager
    def opened(
        self, parameters: Mapping[str, Any], on_tracked: Callable[[str], None] | None = None
    ) -> Iterator[None]:
        """The parent run lasts as long as the block. `result` is complete after it."""
        with claim(self.folder):
            if self._resumes:
                close_if_dead(self.folder)
            # MLflow does not let a parameter change.
            experiment = self._record.experiment or dict(parameters)
            delivery = self._begin(self.folder, replace(self._record, experiment=experiment))
            try:
                with tracked(delivery, on_tracked):
                    yield
            finally:
                self.result |= delivery.links()
                if self._has_view:
                    charts = delivery.view_url(charts=True) if delivery.complete else None
                    self.result["mlflow_charts_url"] = charts

    def child(
        self, name: str, planned: PlannedJob, data: PreparedData, folder: RunFolder | None = None
    ) -> AbstractContextManager[Run]:
        out = (folder or self._next_folder(name)).path
        return open_run(planned, data, out=out, tags=self._tags, name=name[:250], parent=self._link)

    def refused(
        self, name: str, settings: Mapping[str, Any], reason: str, folder: RunFolder | None = None
    ) -> None:
        """Record a variant that could not start as a FAILED child run."""
        folder = folder or self._next_folder(name)
        record = describe_origin(self._job, name, self._hardware, self._tags)
        record = replace(record, name=name[:250], parent=self._link, experiment=dict(settings))
        with claim(folder):
            delivery = self._begin(folder, record)
            end_run(folder, "FAILED", f"It could not run: {reason}")
            Uploader(delivery, None).close()

    def annotate(self, folder: RunFolder, judgement: Judged) -> None:
        """Add a judgement to a child run that has ended, and deliver it."""
        with claim(folder):
            folder.events.append(judgement)
            Uploader(Delivery(self._store, folder), None).close()

    def conclude(
        self,
        document: Mapping[str, Any],
        heading: str,
        text: str,
        metrics: Mapping[str, float] = {},
        tags: Mapping[str, str] = {},
        attached: Sequence[str] = (),
        view: Sequence[str] | None = None,
    ) -> None:
        """Keep the outcome as `<kind>.json`, and its table as `<kind>.txt` and the description.

        `view` is what to show in a view of the children in MLflow.
        """
        self.result = {
            "version": FORMAT,
            "experiment": self._job.name,
            **document,
            "run_dir": str(self.folder.path),
        }
        self._has_view = view is not None
        files = [f"{self._kind}.json", f"{self._kind}.txt"]
        write_json(self.folder.path / files[0], self.result)
        with atomic(self.folder.path / files[1]) as draft:
            draft.write_text(f"{text}\n", encoding="utf-8")
        files += attached
        self.folder.events.append(
            Judged(heading=heading, text=text, metrics=metrics, tags=tags, files=files, view=view)
        )

    def _next_folder(self, name: str) -> RunFolder:
        self._children += 1
        return self.folder_of(name, self._children)

    def folder_of(self, name: str, number: int) -> RunFolder:
        words = re.findall(r"\w+", name, re.ASCII)
        return RunFolder(self.folder.path / "-".join([f"{number:02}", *words])[:80])

    def _begin(self, folder: RunFolder, record: Record) -> Delivery:
        folder.events.path.touch()
        write_json(folder.record, record.to_json())
        return Delivery(self._store, folder)
