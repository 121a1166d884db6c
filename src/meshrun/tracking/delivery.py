"""Send MLflow whatever it does not have yet of a run folder.

The receipt, mlflow.json, says how far delivery has come. Every call can be repeated without harm,
so one that failed halfway is simply made again.
"""

import json
import posixpath
import threading
from collections.abc import Mapping
from itertools import count, islice
from typing import TYPE_CHECKING, Any

from meshrun.files import read_json, write_json
from meshrun.progress import log
from meshrun.tracking import translation, views
from meshrun.tracking.store import Store
from meshrun.training.events import Event
from meshrun.training.run_folder import FORMAT, RunFolder

if TYPE_CHECKING:
    from mlflow import MlflowClient

_EVENTS_A_BATCH = 250
_ID_TAG = "meshrun_id"
_CREATING = threading.Lock()  # a comparison and its variants are delivered side by side


class Delivery:
    def __init__(self, store: Store, folder: RunFolder) -> None:
        self.store, self._folder = store, folder
        self._record = folder.read_record()
        self._receipt = read_json(folder.receipt, FORMAT) if folder.receipt.exists() else {}
        self._confirmed, self._pushing = False, threading.Lock()
        self.sent_elsewhere = self._receipt.get("store") != store.name and self.complete
        if self._receipt.get("store") != store.name:
            self._receipt = {}

    @property
    def complete(self) -> bool:
        return bool(self._receipt.get("offset") == self._folder.events.path.stat().st_size)

    @property
    def run_id(self) -> str | None:
        return self._receipt.get("run_id")

    @property
    def url(self) -> str | None:
        if not self.run_id:
            return None
        page = f"experiments/{self._receipt['experiment_id']}/runs/{self.run_id}"
        return f"{self.store.ui}/#/{page}?workflowType=machine_learning"  # not the GenAI pages

    def view_url(self, *, charts: bool, relative: bool = False) -> str:
        """Of the view that a comparison saves. A relative one works wherever the UI is served."""
        ui = "." if relative else self.store.ui
        return views.link(ui, self._receipt["experiment_id"], self._record["id"], charts=charts)

    @property
    def _client(self) -> "MlflowClient":
        return self.store.connect()

    def push(self) -> bool:
        """Returns whether there was anything to send."""
        with self._pushing:  # a courier that was given up on may still be at it
            return self._push()

    def _push(self) -> bool:
        if self.run_id and not self._confirmed and not self._run_exists():
            self._receipt = {}
        self._confirmed = True
        if self.complete:
            return False
        if not self.run_id:
            self._open()
        events = self._folder.events
        while batch := list(islice(events.since(self._receipt["offset"]), _EVENTS_A_BATCH)):
            self._send([event for event, _ in batch])
            self._sign(offset=batch[-1][1])
        return True

    def _run_exists(self) -> bool:
        """The store may have been replaced by an empty one since the receipt was written."""
        client = self._client
        from mlflow.exceptions import MlflowException

        try:
            client.get_run(self._receipt["run_id"])
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False
        return True

    def _sign(self, **fields: Any) -> None:
        receipt = self._receipt | {"version": FORMAT, "store": self.store.name, **fields}
        write_json(self._folder.receipt, receipt)
        self._receipt = receipt

    def _experiment_id(self) -> str:
        client = self._client
        from mlflow.exceptions import MlflowException

        name = wanted = self._record["experiment_name"]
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
        client, record = self._client, self._record
        from mlflow.entities import Dataset, DatasetInput, Param, RunTag

        experiment_id = self._experiment_id()
        family = {}
        if parent := record.get("parent"):
            family["mlflow.parentRunId"] = self._find_or_create(experiment_id, parent, {})
        run_id = self._find_or_create(experiment_id, record, family)
        params = [Param(*pair) for pair in translation.parameters(record).items()]
        for start in range(0, len(params), 100):
            client.log_batch(run_id, params=params[start : start + 100])
        client.log_batch(run_id, tags=[RunTag(*pair) for pair in translation.tags(record).items()])
        if data := record.get("data"):
            dataset = Dataset(
                record["experiment"]["dataset"], data["dvc_hash"], "dvc", json.dumps(data["recipe"])
            )
            client.log_inputs(run_id, [DatasetInput(dataset)])
        self._attach(run_id, ["run.json", "plan.json", "plan.png"])
        for file in record.get("code", {}):
            folder = posixpath.dirname(f"code/{file}")
            client.log_artifact(run_id, str(self._folder.code / file), folder)
        self._sign(experiment_id=experiment_id, run_id=run_id, offset=0)

    def _find_or_create(
        self, experiment_id: str, record: Mapping[str, Any], tags: dict[str, str]
    ) -> str:
        """An earlier attempt may have created the run and never heard so; so may a child of it."""
        with _CREATING:
            found = self._client.search_runs([experiment_id], f"tags.{_ID_TAG} = '{record['id']}'")
            if found:
                return str(found[0].info.run_id)
            started, tags = int(record["created"] * 1000), {_ID_TAG: record["id"], **tags}
            return str(
                self._client.create_run(experiment_id, started, tags, record["name"]).info.run_id
            )

    def _attach(self, run_id: str, names: list[str]) -> None:
        for name in names:
            if (self._folder.path / name).exists():
                self._client.log_artifact(run_id, str(self._folder.path / name))

    def _send(self, events: list[Event]) -> None:
        client, run_id = self._client, self._receipt["run_id"]
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, round(event["time"] * 1000), step)
            for event in events
            for name, value, step in translation.metrics(event)
        ]
        for start in range(0, len(metrics), 1000):  # the most that MLflow takes a call
            client.log_batch(run_id, metrics[start : start + 1000])
        for event in events:
            self._attach(run_id, event.get("files", []))
            if event["event"] == "trained":
                from meshrun.tracking.model import log_model

                client.set_tag(run_id, "weights_sha256", event["weights_sha256"])
                if not self._folder.probe.exists():  # a probe keeps no model
                    log_model(client, run_id, self._folder)
            elif event["event"] == "measured" and event.get("warnings"):
                client.set_tag(run_id, "warnings", "\n".join(event["warnings"])[:5000])
            elif event["event"] == "judged":
                for key, value in event["tags"].items():
                    client.set_tag(run_id, key, value)
                links = self._save_view(event["view"]) if event.get("view") is not None else ""
                if event["text"]:
                    self._describe(run_id, links + event["heading"], event["text"])
            elif event["event"] == "status":
                self._set_status(run_id, event)

    def _save_view(self, parameters: list[str]) -> str:
        """Returns links to it, in Markdown."""
        receipt, record = self._receipt, self._record
        view = views.comparison_view(record, receipt["run_id"], parameters)
        self._client.set_experiment_tag(receipt["experiment_id"], views.tag(record["id"]), view)
        table, charts = (self.view_url(charts=each, relative=True) for each in (False, True))
        return f"[Table]({table}), [charts]({charts}), and report.html under Artifacts.\n\n"

    def _set_status(self, run_id: str, event: Event) -> None:
        if event["status"] == "RUNNING":
            self._client.update_run(run_id, "RUNNING")
            return
        if reason := event.get("reason"):
            self._client.set_tag(run_id, "reason", reason[:5000])
            self._describe(run_id, event["status"], reason)
        self._client.set_terminated(run_id, event["status"], round(event["time"] * 1000))

    def _describe(self, run_id: str, heading: str, text: str) -> None:
        """The description, at the top of the run's page. Indented, it is not read as Markdown."""
        quoted = "".join(f"\n    {line}" for line in text.splitlines())
        self._client.set_tag(run_id, "mlflow.note.content", f"{heading}:\n{quoted}"[:7900])
