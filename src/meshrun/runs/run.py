"""A training run: workers fill its folder, and are started again when one is lost."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from meshrun.config.workspace import Workspace
from meshrun.errors import DiskFullError, MeshrunError, TransientError
from meshrun.formats import checkpoints
from meshrun.formats.events import (
    EpochEnded,
    Evaluated,
    Lagging,
    Measured,
    Probed,
    Pruned,
    Sampled,
    Trained,
)
from meshrun.formats.host_files import HostFiles, is_disk_full
from meshrun.formats.prepared import PreparedData
from meshrun.formats.result import Result
from meshrun.formats.run_folder import RunFolder
from meshrun.launch.channel import Channel, Watch, open_channel
from meshrun.launch.kept_worker import KeptWorker
from meshrun.launch.local import WorkerSpec, run_worker
from meshrun.launch.relay import relaying
from meshrun.launch.watchdog import HostLost
from meshrun.launch.worker_group import Done, Preempted, WorkerGroup
from meshrun.objectives.classification import order_warnings
from meshrun.planning.text import tokens_of_run
from meshrun.privacy import scrub
from meshrun.progress import log
from meshrun.runs import hosts, recovery
from meshrun.runs.progress_log import ProgressLog
from meshrun.runs.speed import speed_warnings
from meshrun.tracking.delivery import Delivery


class Run:
    """What `start_run` yields. `result` is complete once its block has ended."""

    def __init__(
        self,
        workspace: Workspace,
        folder: RunFolder,
        data: PreparedData,
        delivery: Delivery,
        stack: ExitStack,
        pretrained: Path | None = None,
    ) -> None:
        self.folder, self.delivery = folder, delivery
        self.summary: Result | None = None  # `result`, typed
        self.resumes = self.finished = False  # its state when it was opened
        self._workspace, self._data, self._stack = workspace, data, stack
        self._record, self._settings = delivery.record, delivery.record.settings
        python, self._tokens = self._settings.python, tokens_of_run(folder, data, workspace)
        self._setup = hosts.host_setup(
            workspace, folder.path, python, data, pretrained, self._tokens
        )
        self._group: WorkerGroup | None = None
        self._restart_reason: str | None = None
        self._trained = self._sampled = self._is_trial = False
        self._needed: Mapping[int, float] = {}

    @property
    def result(self) -> dict[str, Any]:
        """What result.json holds."""
        return self.summary.to_json() if self.summary else {}

    def train(self) -> None:
        """Called again after a failure, it goes on from the last checkpoint."""
        if self.finished:
            return
        if self._trained:
            raise MeshrunError(f"{self.folder.path} has been trained in already. Start a new run.")
        log.info("Training in %s", self.folder.path)
        self._sampled = bool(self.folder.events.last(Sampled))
        if self.resumes and not self._restart_reason:
            self._restart_reason = "it was asked for"
        peak = self._with_restarts(self._train_once).peak_memory_bytes
        trained = self.folder.events.last(Trained)
        warnings = [
            *((trained and trained.warnings) or []),
            *order_warnings(self._record.trained_on.classes),
        ]
        warnings += speed_warnings(self._workspace, self.folder)
        for warning in warnings:
            log.warning("%s", warning)
        if lagging := self.folder.events.last(Lagging):
            warnings.append(lagging.warning)
        scale = self.bits_a_nat
        bits = scale * trained.scores["validation_loss"] if scale and trained else None
        self.folder.events.append(
            Measured(peak_memory_bytes=peak, validation_bits_per_byte=bits, warnings=warnings)
        )
        self._trained = True
        self.delivery.due.set()  # the model is delivered while the test split is scored

    def keep(self, worker: KeptWorker) -> None:
        """Have its jobs done by one process, where they can be. No part of the public API."""
        if self._settings.launcher == "local" and self._settings.processes == 1:
            self._setup = replace(self._setup, kept=worker)

    def train_as_trial(self, needed: Mapping[int, float], worker: KeptWorker) -> bool:
        """For a sweep, and no part of the public API. Returns False if it was pruned.

        `needed` has, by step, the score that it must have reached by that step's validation.
        """
        self.keep(worker)
        self._needed, self._is_trial = needed, True
        self.train()
        return not self.folder.events.last(Pruned)

    def _train_once(self) -> Done:
        saved = None
        if self._restart_reason:
            saved = recovery.rewind(self.delivery, self._restart_reason)
        self._restart_reason = "training was tried again"
        progress_log = ProgressLog(
            self.folder.events, self._settings.log_devices, self.tokens_a_row
        )

        def watch() -> None:
            if not self._sampled:  # while the workers start
                from meshrun.reports.of_run import report_training_data

                sampled = report_training_data(self.folder, self._data, self._tokens)
                self.folder.events.append(sampled)
                self._sampled = True
            progress_log.catch_up()

        arguments = {"checkpoint": saved and saved.name, "needed": list(self._needed.items())}
        return self._workers().work("train", arguments, watch)

    @property
    def bits_a_nat(self) -> float | None:
        """What turns a language model's validation loss into bits a byte. Not public API."""
        tokens = self._tokens if self._record.is_language_model else None
        per_byte = tokens.per_byte("validation") if tokens else None
        return per_byte / math.log(2) if per_byte else None

    @property
    def tokens_a_row(self) -> float | None:
        """In training, without padding. None for images. Not public API."""
        task = self._record.text
        return self._tokens.mean_length("train", task.context) if task and self._tokens else None

    def _with_restarts(self, attempt: Callable[[], Done]) -> Done:
        """A preemption saves a checkpoint and loses nothing, so it does not count as a restart."""
        allowed, used = self._settings.restarts, count(1)
        while True:
            try:
                return attempt()
            except Preempted as error:
                self._restart_reason = str(error)
                log.warning("Starting again: %s", error)
            except HostLost as error:
                self._restart_reason = scrub(str(error)).partition("\n")[0]
                if (number := next(used)) > allowed:
                    spent = f"gave up after {allowed} restart{'s' * (allowed > 1)}: "
                    raise TransientError(f"{spent if allowed else ''}{error}") from None
                log.warning("Restart %d of %d: %s", number, allowed, self._restart_reason)
            except (DiskFullError, OSError) as error:
                if not is_disk_full(error):
                    raise
                raise self._disk_full() from None

    def _disk_full(self) -> DiskFullError:
        HostFiles(self.folder.path).release_reserve()
        with suppress(OSError):
            recovery.clear_drafts(self.folder)
        saved = checkpoints.newest_first(self.folder.checkpoints)
        kept = (
            f"The last checkpoint, {saved[0].name}, is whole"
            if saved
            else "There was no room for a checkpoint"
        )
        return DiskFullError(
            f"the disk is full (no space left for {self.folder.path}, or for the workspace). "
            f"{kept}. Make room, and go on with --resume."
        )

    def probe(self, nudge: int = 0) -> None:
        """Train for `meshrun verify`, which keeps what each layer computed, and no model.

        A `nudge` other than 0 seeds a change of one ulp in the initial weights.
        """
        self._workers().work("probe", {"nudge": nudge})
        self._dismiss_worker()
        self.folder.events.append(Probed())

    def evaluate(self) -> float:
        """Check that the saved model is the validated one, and return its test accuracy."""
        from meshrun.reports.of_run import report_test

        if not (self.finished and (event := self.folder.events.last(Evaluated))):
            kept = self._kept_epoch()
            scores = self._with_restarts(lambda: self._workers().work("evaluate", kept)).result
            self._dismiss_worker()
            event = report_test(self.folder, self._data, self._tokens, Evaluated.from_json(scores))
            self.folder.events.append(event)
            for warning in event.warnings or []:
                log.warning("%s", warning)
            if "test_perplexity" in event.scores:
                log.info(
                    "Test loss: {test_loss:.4f}, perplexity {test_perplexity:.2f}".format_map(
                        event.scores
                    )
                )
            else:
                log.info("Test accuracy: %.2f%%", 100 * event.scores["test_accuracy"])
        return event.scores["test_accuracy"]

    def _dismiss_worker(self) -> None:
        if self._setup.kept and not self._is_trial:
            self._setup.kept.dismiss()

    def _kept_epoch(self) -> dict[str, Any]:
        """What the saved model is checked against. Earlier releases recorded no outputs."""
        if not (trained := self.folder.events.last(Trained)):
            raise MeshrunError(f"{self.folder.path} has no model to evaluate. Train it first.")
        *_, kept = filter(trained.kept, self.folder.events.of_kind(EpochEnded))
        return {"validated": kept.first_outputs, "earlier": trained.kept_earlier}

    @contextmanager
    def time(self, watch: Watch, cache: Path, **paths: None) -> Iterator[Channel]:
        """A worker that times steps, for `regress` and `tune`. No part of the public API."""
        setup, settings = self._setup, self._settings
        code = setup.workspace if self._record.code else None
        spec = WorkerSpec(
            settings.engine, settings.accelerator, setup.python, code, setup.workspace
        )

        def work(socket: str, watch: Watch) -> None:
            own = {"cache": str(cache), "events": str(relay.path), **paths}
            arguments = {"paths": setup.paths | own, "socket": socket}
            run_worker("time", arguments, spec, self.folder.worker_log, watch)

        with relaying(self.folder) as relay, open_channel(work, watch) as channel:
            yield channel

    def _workers(self) -> WorkerGroup:
        """The hosts are kept from first use to the run's end, so that Slurm queues it once."""
        if not self._group:
            # An accelerator must be free for whatever a program does between the steps.
            if not self._setup.kept and self._settings.accelerator == "cpu":
                self.keep(self._stack.enter_context(closing(KeptWorker())))
            self._group = self._stack.enter_context(
                hosts.worker_group_of(self._setup, self._record)
            )
        return self._group
