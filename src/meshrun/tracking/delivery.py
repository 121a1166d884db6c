"""Send MLflow whatever it does not have yet of a run folder.

The receipt, mlflow.json, says how far delivery has come. Every call can be repeated without harm,
so one that failed halfway is simply made again. A batch's metrics are put in the receipt before
they are sent: if their events are then replayed, MLflow still gets each point once.
"""

import json
import posixpath
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshrun.files import write_json
from meshrun.formats.document import FORMAT
from meshrun.formats.events import Event, Judged, Measured, Resumed, Status, Trained
from meshrun.formats.record import Parent, Record
from meshrun.formats.run_folder import RunFolder
from meshrun.progress import log
from meshrun.tracking import translation, views
from meshrun.tracking.failures import NotFoundError
from meshrun.tracking.points import new_points
from meshrun.tracking.receipt import read_receipt
from meshrun.tracking.store import Store
from meshrun.tracking.timeouts import transferring

if TYPE_CHECKING:
    from mlflow import MlflowClient

_EVENTS_A_BATCH = 1000
_ID_TAG, _NOTE = "meshrun_id", "mlflow.note.content"
_CREATING = threading.Lock()  # a comparison and its variants are delivered side by side


class Delivery:
    def __init__(self, store: Store, folder: RunFolder) -> None:
        self.store, self.folder = store, folder
        self.record = folder.read_record()
        self._receipt = read_receipt(folder)
        self._confirmed, self._pushing = False, threading.Lock()
        self._receipt_lock, self._rewinds = threading.RLock(), 0
        self.progress = 0  # it counts the batches and the files that have been sent
        self.uploading = False
        self.due = threading.Event()  # set it, and the uploader does not wait for its next turn
        self._from_the_start = False
        self.sent_elsewhere = self._receipt.get("store") != store.name and self.complete
        if self._receipt.get("store") != store.name:
            self._receipt = {}
        if self._receipt.get("offset", 0) > folder.events.size:
            self._receipt["offset"] = 0  # the log has lost its end, and what is left is sent again

    @property
    def complete(self) -> bool:
        size = self.folder.events.size
        return self._receipt.get("offset") == size and not self._receipt.get("unsent")

    @property
    def run_id(self) -> str | None:
        return self._receipt.get("run_id")

    @property
    def url(self) -> str | None:
        if not self.run_id:
            return None
        page = f"experiments/{self._receipt['experiment_id']}/runs/{self.run_id}"
        return f"{self.store.ui}/#/{page}?workflowType=machine_learning"  # not the GenAI pages

    def links(self) -> dict[str, Any]:
        """A result's fields about MLflow. They are None until it has all of the run."""
        run_id, url = (self.run_id, self.url) if self.complete else (None, None)
        return {"mlflow_run_id": run_id, "mlflow_url": url}

    def view_url(self, *, charts: bool, relative: bool = False) -> str:
        """The URL of a comparison's saved view. A relative one works wherever the UI is served."""
        ui = "." if relative else self.store.ui
        return views.link(ui, self._receipt["experiment_id"], self.record.id, charts=charts)

    @property
    def _client(self) -> "MlflowClient":
        return self.store.connect()

    def push(self) -> bool:
        """Returns whether there was anything to send."""
        # The thread of an uploader that timed out may still be sending.
        with self._pushing, self.store.client():
            return self._push()

    def _push(self) -> bool:
        if self.run_id and not self._confirmed and not self._run_exists():
            self._receipt = {}
        self._confirmed = True
        if self.complete:
            return False
        if not self.run_id:
            self._open()
        self._send_metrics()
        while True:
            with self._receipt_lock:
                events = self.folder.events.since(self._receipt["offset"])
                if not (batch := list(islice(events, _EVENTS_A_BATCH))):
                    return True
                rewinds = self._rewinds
                self._queue_metrics([event for event, _ in batch])
            self._send_metrics()
            self._send([event for event, _ in batch])
            with self._receipt_lock:
                if rewinds == self._rewinds:
                    self._update_receipt(offset=batch[-1][1])
            self.progress += 1

    @contextmanager
    def rewinding(self, offset: int) -> Iterator[None]:
        """For a block that rewrites the events from the byte `offset` on."""
        with self._receipt_lock:
            self._rewinds += 1
            if stored := read_receipt(self.folder):  # it may belong to another store
                write_json(self.folder.receipt, stored | {"offset": min(offset, stored["offset"])})
            if self._receipt:
                self._receipt["offset"] = min(offset, self._receipt["offset"])
            yield

    def _queue_metrics(self, events: list[Event]) -> None:
        marks = dict(self._receipt.get("marks", {}))
        unsent = [
            (name, value, round(event.time * 1000), step)
            for event in events
            for name, value, step in new_points(event, marks)
        ]
        if unsent or marks != self._receipt.get("marks", {}):
            self._update_receipt(marks=marks, unsent=unsent)

    def _send_metrics(self) -> None:
        if not (unsent := self._receipt.get("unsent")):
            return
        client = self._client
        from mlflow.entities import Metric

        for start in range(0, len(unsent), 1000):  # the most that MLflow takes a call
            client.log_batch(
                self._receipt["run_id"], [Metric(*each) for each in unsent[start : start + 1000]]
            )
        self._update_receipt(unsent=[])

    def _run_exists(self) -> bool:
        """The store may have been replaced by an empty one since the receipt was written."""
        try:
            with self.store.client() as client:
                client.get_run(self._receipt["run_id"])
        except NotFoundError:
            return False
        return True

    def _update_receipt(self, **fields: Any) -> None:
        with self._receipt_lock:
            receipt = self._receipt | {"version": FORMAT, "store": self.store.name, **fields}
            write_json(self.folder.receipt, receipt)
            self._receipt = receipt

    def _experiment_id(self) -> str:
        client = self._client
        from mlflow.exceptions import MlflowException

        name = wanted = self.record.experiment_name
        # A deleted experiment keeps its name, and restoring it would bring back all its runs.
        for number in count(2):
            experiment = client.get_experiment_by_name(name)
            if experiment is None or experiment.lifecycle_stage == "active":
                break
            name = f"{wanted} ({number})"
        if name != wanted:
            log.warning("MLflow's experiment %r was deleted, so this run is in %r.", wanted, name)
        if experiment is None:
            try:
                # The tag makes the experiment's page open on its training runs.
                kind = {"mlflow.experimentKind": "custom_model_development"}
                root = self.store.artifact_root
                return str(client.create_experiment(name, root and f"{root}/{wanted}", kind))
            except MlflowException:  # another run may just have created it
                if (experiment := client.get_experiment_by_name(name)) is None:
                    raise
        return str(experiment.experiment_id)

    def _open(self) -> None:
        client, record = self._client, self.record
        from mlflow.entities import Dataset, DatasetInput, Param, RunTag
        from mlflow.exceptions import MlflowException

        experiment_id = self._experiment_id()
        nesting = {}
        if parent := record.parent:
            nesting["mlflow.parentRunId"] = self._find_or_create(experiment_id, parent, {})
        run_id = self._find_or_create(experiment_id, record, nesting)
        params = [Param(*pair) for pair in record.parameters().items()]
        for start in range(0, len(params), 100):
            client.log_batch(run_id, params=params[start : start + 100])
        client.log_batch(run_id, tags=[RunTag(*pair) for pair in translation.tags(record).items()])
        if data := record.data:
            dataset = Dataset(
                record.settings.dataset, data.dvc_hash, "dvc", json.dumps(data.recipe)
            )
            try:
                client.log_inputs(run_id, [DatasetInput(dataset)])
            except MlflowException:  # another run may have added the data set at this moment
                client.log_inputs(run_id, [DatasetInput(dataset)])
        self._attach(run_id, ["run.json", "plan.json", "plan.png"])
        for file in record.code:
            folder = posixpath.dirname(f"code/{file}")
            with self._upload_of(self.folder.code / file):
                client.log_artifact(run_id, str(self.folder.code / file), folder)
        self._from_the_start = True
        self._update_receipt(experiment_id=experiment_id, run_id=run_id, offset=0)

    def _find_or_create(
        self, experiment_id: str, record: Record | Parent, tags: dict[str, str]
    ) -> str:
        """The run may exist already: made by a call whose reply was lost, or by a child run."""
        with _CREATING:
            found = self._client.search_runs([experiment_id], f"tags.{_ID_TAG} = '{record.id}'")
            if found:
                return str(found[0].info.run_id)
            started, tags = int(record.created * 1000), {_ID_TAG: record.id, **tags}
            return str(
                self._client.create_run(experiment_id, started, tags, record.name).info.run_id
            )

    def _attach(self, run_id: str, names: Sequence[str]) -> None:
        for name in names:
            if (file := self.folder.path / name).exists():
                with self._upload_of(file):
                    self._client.log_artifact(run_id, str(file))

    @contextmanager
    def _upload_of(self, file: Path) -> Iterator[None]:
        self.uploading = True
        try:
            with transferring(file.stat().st_size if file.exists() else 0):
                yield
            self.progress += 1
        finally:
            self.uploading = False

    def _send_model(self, run_id: str, event: Trained) -> None:
        from meshrun.tracking.model import log_model

        # A delivery from the start sends every file, which repairs any that MLflow has lost.
        is_in_folder = self.folder.model.exists() and event == self.folder.events.last(Trained)
        again = self._from_the_start and is_in_folder
        with self._upload_of(self.folder.model):
            log_model(self._client, run_id, self.folder, event.weights_sha256, again=again)
        if again:
            self._from_the_start = False

    def _send(self, events: list[Event]) -> None:
        client, run_id = self._client, self._receipt["run_id"]
        statuses = [event for event in events if isinstance(event, Status)]
        for event in events:
            self._attach(run_id, event.files or [])
            tags = dict(event.tags or {})
            match event:
                case Trained():
                    client.set_tag(run_id, "weights_sha256", event.weights_sha256)
                    if not self.folder.probe.exists():  # a probe keeps no model
                        self._send_model(run_id, event)
                case Measured() if event.warnings:
                    tags["warnings"] = "\n".join(event.warnings)[:5000]
                case Judged():
                    links = self._save_view(event.view) if event.view is not None else ""
                    if event.text:
                        self._describe(run_id, links + event.heading, event.text)
                case Resumed():
                    tags |= translation.resume_tags(event)
                case Status() if event is statuses[-1]:
                    self._set_status(run_id, event)
            for key, value in tags.items():
                client.set_tag(run_id, key, value)

    def _save_view(self, parameters: Sequence[str]) -> str:
        """Returns links to it, in Markdown."""
        receipt, record = self._receipt, self.record
        view = views.comparison_view(record, receipt["run_id"], parameters)
        self._client.set_experiment_tag(receipt["experiment_id"], views.tag(record.id), view)
        table, charts = (self.view_url(charts=each, relative=True) for each in (False, True))
        return f"[Table]({table}), [charts]({charts}), and report.html under Artifacts.\n\n"

    def _set_status(self, run_id: str, event: Status) -> None:
        client = self._client
        if reason := event.reason:
            client.set_tag(run_id, "reason", reason[:5000])
            self._describe(run_id, event.status, reason)
        elif "reason" in (tags := client.get_run(run_id).data.tags):  # it has been resumed
            if tags.get(_NOTE, "").startswith(("FAILED:", "KILLED:")):
                client.delete_tag(run_id, _NOTE)
            client.delete_tag(run_id, "reason")
        if event.status == "RUNNING":
            client.update_run(run_id, "RUNNING")
        else:
            client.set_terminated(run_id, event.status, round(event.time * 1000))

    def _describe(self, run_id: str, heading: str, text: str) -> None:
        """The description, at the top of the run's page. Indented, it is not read as Markdown."""
        quoted = "".join(f"\n    {line}" for line in text.splitlines())
        self._client.set_tag(run_id, _NOTE, f"{heading}:\n{quoted}"[:7900])
