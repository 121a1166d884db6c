"""One retraining: look for a change, train a challenger, and decide."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

from meshrun.config.retraining import Retrain
from meshrun.data.images import example_index
from meshrun.data.sources.source import Profile
from meshrun.errors import MeshrunError, TransientError
from meshrun.files import atomic, remove, write_json
from meshrun.formats.document import FORMAT
from meshrun.formats.events import Judged, Listed
from meshrun.planning.detection import detect_hardware
from meshrun.planning.job import Job
from meshrun.progress import log
from meshrun.reports import decision as decision_report
from meshrun.retraining import changes, pruning
from meshrun.retraining.champion import open_champion
from meshrun.retraining.comparison import compare
from meshrun.retraining.indexes import index_of
from meshrun.retraining.rollback import check_rollbacks
from meshrun.retraining.webhook import Webhook
from meshrun.runs.locking import claim
from meshrun.runs.result import write_result
from meshrun.runs.saved_model import open_saved_model
from meshrun.runs.starting import open_run
from meshrun.tracking.registry import Registry, Version
from meshrun.tracking.store import Store, patiently
from meshrun.versioning.datasets import pinned, prepare, push
from meshrun.workflows.train import plan_training

_FILES = ("decision.json", "decision.md")
_LINKS = ("run_dir", "mlflow_run_id", "mlflow_url")
_MOST_COMPARISONS = 5


class Retraining:
    """What `start_retraining` yields. `result` is complete once there is a decision."""

    def __init__(
        self,
        job: Job,
        webhook: Webhook,
        stack: ExitStack,
        force: bool,
        accept_labels: bool,
        tags: Mapping[str, str],
        on_tracked: Callable[[str], None] | None,
    ) -> None:
        self._job, self._webhook, self._stack = job, webhook, stack
        self._force, self._accept_labels = force or accept_labels, accept_labels
        self._tags, self._on_tracked = {**tags, "kind": pruning.KIND}, on_tracked
        self._settings = job.config.retrain or Retrain()
        self._registry = Registry(Store(job.workspace), job.name)
        self.result: dict[str, Any] = {}

    @property
    def markdown(self) -> str:
        return decision_report.as_markdown(self.result)

    def is_due(self) -> bool:
        """Prepare the data, and say whether to train. If not, the decision is `unchanged`."""
        job, registry = self._job, self._registry
        last = registry.last_decision()
        self._recover(last)
        data = prepare(job.dataset, strict=True)
        is_own_photos = data.kind == "images" and job.dataset.source.may_change
        if is_own_photos and "contents" not in data.origin:
            data = prepare(job.dataset, force=True)
        self._prepared = data
        self._inputs = changes.inputs_of(job, data, self._settings)
        self._changed = changes.between(last["inputs"], self._inputs) if last else []
        champion = registry.champion()
        afresh = last is None or (last["has_champion"] and not champion)  # a user has deleted it
        if last is None or afresh or self._changed or self._force:
            log.info("%s", decision_report.why_training(self._changed, first=afresh))
            return True
        reason = (
            "The data, the parameters and the model's code are as they were at the last attempt, "
            f"which was {last['decision']}."
        )
        reason += f" {last['reason']}" * (last["decision"] == "rejected")
        self.result = self._document("unchanged", reason, champion)
        return False

    def _recover(self, last: dict[str, Any] | None) -> None:
        """Report what interrupted attempts left unreported. Prune now, as this one may fail too."""
        for folder in pruning.close_dead(self._job.workspace, self._job.name):
            reason = f"the attempt in {folder.path.name} ended abruptly, as on SIGKILL."
            log.warning("An earlier retraining failed: %s", reason)
            self._webhook.send("failed", f"retraining failed: {reason}", {"reason": reason})
        if last and last.pop("unfinished", False) and (champion := self._registry.champion()):
            text = (
                f"version {champion.number} was promoted, by an attempt that was then interrupted."
            )
            log.warning("%s", text.capitalize())
            details = {"reason": last["reason"], "champion_version": champion.number}
            self._webhook.send("promoted", text, details)
            self._registry.remember(last)
        self._prune()

    def _prune(self) -> None:
        try:
            pruning.prune(self._job.workspace, self._registry, self._settings.keep_runs)
        except (MeshrunError, OSError) as error:
            log.warning("Old run folders were not pruned: %s", error)

    def push(self) -> None:
        """Before training, so that no model is promoted whose data only this machine has."""
        if self._settings.push and push(self._job.dataset, self._prepared):
            self._tags["data_pushed"] = "true"

    def train(self) -> None:
        workspace = self._job.workspace
        self._data = data = self._stack.enter_context(pinned(workspace, self._prepared))
        self._job = job = self._job.knowing(Profile.of(data))
        planned = plan_training(self._with_its_start(job), detect_hardware(), data)
        self._examples = index_of(data, job.config.objective)
        # The code may have been edited since `is_due`, and what the run trains with counts.
        self._inputs = changes.inputs_of(job, data, self._settings)
        with open_run(planned, data, tags=self._tags, on_tracked=self._on_tracked) as run:
            self._examples.write(run.folder.path / example_index.FILE)
            run.folder.events.append(Listed(files=[example_index.FILE]))
            run.train()
            run.evaluate()
            remove(run.folder.checkpoints)  # nothing resumes a challenger
        self._folder, self._delivery = run.folder, run.delivery

    def _with_its_start(self, job: Job) -> Job:
        if not changes.wants_champion(job, self._settings):
            return job
        if champion := self._registry.champion():
            return job.varied({"init_from": f"models:/{job.name}/{champion.number}"})
        log.info("There is no champion to start from yet.")
        return job.varied({"init_from": None}) if changes.names_champion(job) else job

    def decide(self) -> str:
        """Judge the challenger, record that, and return `promoted` or `rejected`.

        Moving the alias is one call, and comes after the model and its evidence have been stored.
        """
        with claim(self._folder):
            patiently(self._deliver)
            for _ in range(_MOST_COMPARISONS):
                if patiently(self._judge_and_promote):
                    break
                log.warning("The champion has just changed. Comparing with the new one.")
            else:
                raise TransientError("the champion keeps changing. Try again.")
            self._announce()
            self._record()
            patiently(self._deliver)
            patiently(lambda: self._registry.remember(self._decision_tag))
        self._prune()
        return str(self.result["decision"])

    def _deliver(self) -> None:
        self._delivery.push()
        result = write_result(self._delivery)
        assert result
        self._trained = result

    def _judge_and_promote(self) -> bool:
        """False if the champion has changed meanwhile."""
        registry, run_id = self._registry, str(self._delivery.run_id)
        champion = registry.champion()
        if not (champion and champion.run_id == run_id):  # an earlier try may have promoted it
            last = registry.last_decision() or {"number": 0, "rejections": 0}
            self.result = self._judge(champion)
            rejected = self.result["decision"] == "rejected"
            self.result["rejections"] = last["rejections"] + 1 if rejected else 0
            self._decision_tag = {
                "number": last["number"] + 1,
                "run_id": run_id,
                "inputs": self._inputs,
            }
            self._decision_tag |= {
                key: self.result[key] for key in ("decision", "reason", "rejections")
            }
            self._decision_tag["has_champion"] = bool(champion) or not rejected
            if rejected and champion and self._accept_labels:
                registry.tag(champion, "accepted_labels", run_id)
            if not rejected and not (champion := self._promote(run_id, champion)):
                return False
        self.result["champion_version"] = champion and champion.number
        return True

    def _judge(self, version: Version | None) -> dict[str, Any]:
        job, settings, registry = self._job, self._settings, self._registry
        opened = open_champion(job, self._data, registry, version) if version else nullcontext()
        with opened as champion, open_saved_model(self._folder.path, job.workspace) as ours:
            found = compare(job, self._data, ours, self._examples, champion, self._accept_labels)
        checks = list(
            check_rollbacks(registry, self._inputs, self._trained.weights_sha256, self._examples)
        )
        checks += found.checks
        failed = [check for check in checks if not check.passed]
        decisive = "paired test" if champion else "guessing"
        reason = (failed or [check for check in checks if check.name == decisive])[0].finding
        record = self._delivery.record
        return self._document("rejected" if failed else "promoted", reason, version) | {
            "compared_with": version and version.number,
            "objective": job.config.objective,
            "data": found.data,
            "recipe": changes.in_recipe(record, champion.record) if champion else {},
            "scores": found.scores,
            "left_out": found.left_out,
            "confidence": settings.confidence,
            "checks": [check._asdict() for check in checks],
            "result": self._trained.to_json(),
            **{key: getattr(self._trained, key) for key in _LINKS},
        }

    def _document(self, decision: str, reason: str, champion: Version | None) -> dict[str, Any]:
        revision = self._job.workspace.revision
        return {
            "version": FORMAT,
            "experiment": self._job.name,
            "decision": decision,
            "reason": reason,
            "champion_version": champion and champion.number,
            "changed": self._changed,
            "revision": revision and revision.commit,
            **dict.fromkeys(["result", *_LINKS]),
        }

    def _promote(self, run_id: str, champion: Version | None) -> Version | None:
        record = self._delivery.record
        figures = self._metrics() | {
            "weights_sha256": self._trained.weights_sha256,
            "data_fingerprint": record.trained_on.fingerprint,
            "dvc_hash": record.trained_on.dvc_hash,
            "git_commit": record.git.commit,
        }
        description = decision_report.as_description(self.result)
        return self._registry.promote(run_id, champion, self._decision_tag, figures, description)

    def _metrics(self) -> dict[str, float]:
        scores = self.result["scores"]
        return {f"gate/{k}": v for k, v in scores.items() if isinstance(v, int | float)}

    def _record(self) -> None:
        folder, result = self._folder, self.result
        write_json(folder.path / _FILES[0], result)
        with atomic(folder.path / _FILES[1]) as draft:
            draft.write_text(self.markdown, encoding="utf-8")
        folder.events.append(
            Judged(
                heading=result["decision"],
                text=decision_report.as_text(result),
                metrics=self._metrics(),
                tags={"decision": result["decision"]},
                files=_FILES,
                view=None,
            )
        )

    def _announce(self) -> None:
        result = self.result
        keys = ("decision", "reason", "champion_version", "rejections", "scores", "mlflow_url")
        details = {key: result[key] for key in keys}
        if result["decision"] == "promoted":
            text = f"version {result['champion_version']} was promoted. {result['reason']}"
            self._webhook.send("promoted", text, details)
        elif result["rejections"] % self._settings.alert_after == 0:
            text = f"{result['rejections']} rejected in a row. The last: {result['reason']}"
            self._webhook.send("rejected", text, details)
