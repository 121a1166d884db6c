"""Train a sweep's trials one at a time in one worker, and score the test split for the winner."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

from meshrun.errors import DiskFullError, DivergedError, InputError, MeshrunError
from meshrun.files import remove
from meshrun.formats.comparable import BITS, LOSS, lower_is_better
from meshrun.formats.events import Compiled, EpochEnded, Judged, Trained
from meshrun.formats.prepared import PreparedData
from meshrun.formats.run_folder import RunFolder
from meshrun.hardware.machine import Hardware
from meshrun.launch.kept_worker import KeptWorker
from meshrun.planning.job import Job
from meshrun.progress import log
from meshrun.reports import sweep_table
from meshrun.runs.lifecycle import reason_for
from meshrun.runs.run import Run
from meshrun.runs.starting import reopen_run
from meshrun.studies.parent_run import ParentRun
from meshrun.studies.sweeping import space
from meshrun.studies.sweeping.lines import lines_for
from meshrun.studies.sweeping.pruning import needed_scores
from meshrun.studies.sweeping.trials import Progress, Trial
from meshrun.studies.tuning.search import plan_or_tune
from meshrun.tracking import views


class Sweep:
    """What `start_sweep` yields. `result` is complete once its block has ended."""

    def __init__(
        self,
        job: Job,
        hardware: Hardware,
        data: PreparedData,
        parent: ParentRun,
        state: Progress,
        values: space.Space,
        in_bits: bool = False,
    ) -> None:
        """With `in_bits`, a trial's score is its validation loss in bits a byte."""
        self._job, self._hardware, self._data = job, hardware, data
        self._parent, self._state, self._worker = parent, state, KeptWorker()
        self._space, self._monitor = values, BITS if in_bits else job.config.monitor
        self._code = job.code()
        self._sign = 1 if lower_is_better(self._monitor) else -1  # makes lower better
        self._trials = list(map(Trial.from_json, state.trials))
        self._count = int(min(state.count, space.size(self._space)))

    @property
    def result(self) -> dict[str, Any]:
        return self._parent.result

    def remaining(self) -> Iterator[int]:
        """The number of the next trial, for as long as there is one. Call `run` for each."""
        while len(self._trials) < self._count:
            yield len(self._trials) + 1

    def run(self) -> dict[str, Any]:
        """Train the next trial. However that ends, it is a result, unless the disk is full."""
        from meshrun.studies.sweeping.sampling import next_settings  # Optuna is slow to import

        if changed := [
            name for name, now in self._job.code().items() if self._code.get(name) != now
        ]:
            raise InputError(
                f"{', '.join(changed)} has changed, so further trials could not be compared with "
                "those so far. Put it back to go on; otherwise the command starts a new sweep."
            )
        settings = next_settings(self._space, self._trials, self._state.seed, self._sign)
        trial = Trial(number=len(self._trials) + 1, settings=settings)
        log.info("Trial %d of %d: %s", trial.number, self._count, trial.name.partition(": ")[2])
        folder, run = self._parent.folder_of("trial", trial.number), None
        try:
            job = space.trial_job(self._job, settings)
            if folder.record.exists() and folder.read_record().data:
                job = replace(job, resumes=folder.path)
            planned = plan_or_tune(job, self._hardware, self._data)
            with self._parent.child(trial.name, planned, self._data, folder) as run:
                trial = self._trained(trial, run)
        except DiskFullError:
            raise
        except MeshrunError as error:
            status = "diverged" if isinstance(error, DivergedError) else "failed"
            status = "skipped" if run is None and isinstance(error, InputError) else status
            trial = replace(
                trial, status=status, reason=self._job.without_origin(reason_for(error))
            )
            if not folder.record.exists():
                self._parent.refused(trial.name, settings, str(trial.reason), folder)
        run_id = run.delivery.run_id if run else None
        self._trials.append(replace(trial, folder=folder.path.name, mlflow_run_id=run_id))
        self._save()
        log.info(
            "Trial %d: %s", trial.number, sweep_table.outcome_of(trial.to_json(), self._monitor)
        )
        for each in self._trials:  # the winner's would explain a saved model that differs
            if each is not self._winner:
                remove(self._folder_of(each).checkpoints)
        return self._row(self._trials[-1])

    def _trained(self, trial: Trial, run: Run) -> Trial:
        record, events = run.delivery.record, run.folder.events
        settings, examples = record.settings, record.trained_on.splits["train"]
        period = settings.validate_every or settings.steps_per_epoch(examples)
        last = settings.last_step(examples)
        needed = needed_scores(self._trials, period, last) if self._state.prune else {}
        scale = (run.bits_a_nat or 1) if self._monitor == BITS else 1  # a worker knows only nats
        finished = run.train_as_trial({at: x / scale for at, x in needed.items()}, self._worker)

        validations = list(events.of_kind(EpochEnded))
        scores = (scale * each.scores[settings.monitor] for each in validations)
        best = list(accumulate(scores, min if self._sign > 0 else max))
        curve = [[each.step / last, x] for each, x in zip(validations, best, strict=True)]
        end = events.last(Trained) or validations[-1]
        metrics = {name: x for name, x in end.scores.items() if name.startswith("validation_")}
        metrics |= {BITS: bits * metrics[LOSS]} if (bits := run.bits_a_nat) else {}
        compiled = events.last(Compiled)
        assert compiled
        metrics |= {"steps": validations[-1].step, "compile_seconds": compiled.compile_seconds}
        trial = replace(trial, curve=curve, metrics=metrics)
        if finished:
            trial = replace(trial, status="ok", score=metrics[self._monitor])
        else:
            step = validations[-1].step
            reason = (
                f"by step {step:,} of {last:,}, its best {self._monitor} was {best[-1]:.4g}. "
                f"The finished trials' median was {needed[step]:.4g}."
            )
            trial = replace(trial, status="pruned", score=best[-1], reason=reason)
        tags = {"trial": trial.status}
        events.append(Judged(heading=trial.status, text=trial.reason, tags=tags, view=None))
        return trial

    def _save(self, *, concluded: bool = False) -> None:
        origins = {name: each.to_json() for name, each in self._job.origins.items()}
        trials = [each.to_json() for each in self._trials]
        state = replace(self._state, trials=trials, origins=origins, concluded=concluded)
        state.write(self._parent.folder.path)

    @property
    def _winner(self) -> Trial | None:
        """As for the validations of one run, the loss decides a tie."""

        def rank(trial: Trial) -> tuple[float, float]:
            return self._sign * (trial.score or 0), (trial.metrics or {})["validation_loss"]

        return min((each for each in self._trials if each.status == "ok"), key=rank, default=None)

    def _folder_of(self, trial: Trial) -> RunFolder:
        return RunFolder(self._parent.folder.path / str(trial.folder))

    def _row(self, trial: Trial) -> dict[str, Any]:
        row = dict.fromkeys(["reason", "score", "mlflow_run_id"]) | trial.to_json()
        del row["folder"]
        return row | {"metrics": trial.metrics or {}, "run_dir": str(self._folder_of(trial).path)}

    def _conclude(self) -> None:
        from meshrun.reports.sweep_page import write_sweep_page

        self._worker.close()
        winner, best, lines = self._winner, None, None
        if winner:
            result = self._tested(winner)
            best = self._row(winner) | {"result": result}
            lines = lines_for(space.trial_job(self._job, winner.settings))
        page = self._parent.folder.path / "report.html"
        document = {
            "monitor": self._monitor,
            "seed": self._state.seed,
            "space": {
                k: x._asdict() if isinstance(x, space.Range) else x for k, x in self._space.items()
            },
            "exhausted": self._count < self._state.count,
            "best": best,
            "trials": list(map(self._row, self._trials)),
            "lines": lines,
            "report": str(page),
        }
        write_sweep_page(page, self._job.name, document)
        text, figures = (
            sweep_table.as_text(self._job.name, document),
            (winner and winner.metrics) or {},
        )
        self._parent.conclude(
            document | {"table": text},
            "Trials",
            text,
            {f"best_{name}": x for name, x in figures.items() if name.startswith("validation_")},
            {"best": winner.name[:5000]} if winner else {},
            attached=[page.name],
            view=[key for key in self._space if key != "variant"] + self._metrics_to_view(),
        )

    def _metrics_to_view(self) -> list[str]:
        trained = (self._folder_of(each) for each in self._trials if each.status == "ok")
        records = [folder.read_record() for folder in trained if folder.record.exists()]
        return views.metrics_for(records) if records else []

    def _tested(self, winner: Trial) -> dict[str, Any]:
        """Once, even if the sweep is interrupted after it."""
        log.info("The best on validation is trial %d. Scoring it on the test split.", winner.number)
        with reopen_run(self._job.workspace, folder := self._folder_of(winner), self._data) as run:
            run.finished = folder.result.exists()
            run.evaluate()
            folder.events.append(
                Judged(heading="best", text=None, tags={"trial": "best"}, view=None)
            )
            remove(folder.checkpoints)
        return run.result
