"""Progress on stderr, results on stdout."""

import json
import logging
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from meshrun.formats.result import Result
from meshrun.progress import Progress, log

if TYPE_CHECKING:
    import rich.progress


class Display(logging.Handler):
    """One live bar on a terminal; plain lines anywhere else."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: rich.progress.Progress | None = None

    @classmethod
    def install(cls) -> "Display":
        display = cls()
        log.handlers, log.propagate = [display], False
        log.setLevel(logging.INFO)
        return display

    def emit(self, record: logging.LogRecord) -> None:
        progress = getattr(record, "progress", None)
        if progress and sys.stderr.isatty():
            self._advance(progress)
        elif line := self._line(record):
            try:
                print(line, file=sys.stderr, flush=True)  # Rich prints it above a live bar
            except OSError:  # the terminal or pipe is gone, and the run must still be closed
                self.setLevel(logging.CRITICAL)

    def _line(self, record: logging.LogRecord) -> str | None:
        text = self.format(record)
        if record.name.startswith("prefect"):
            failed = record.levelno >= logging.ERROR or "in state Failed" in text
            if failed and not record.exc_info:
                return None  # Prefect repeats the error four times; it is printed once, at the end
            return f"[{getattr(record, 'task_name', None) or 'prefect'}] {text}"
        return f"Warning: {text}" if record.levelno >= logging.WARNING else text

    def _advance(self, progress: Progress) -> None:
        from rich import progress as bars
        from rich.console import Console

        if self._bar is None:
            self._bar = bars.Progress(
                bars.TextColumn("{task.description}", markup=False),
                bars.BarColumn(bar_width=None),
                bars.TextColumn("{task.fields[detail]}", markup=False),
                bars.TimeRemainingColumn(),
                console=Console(stderr=True, soft_wrap=True),
                refresh_per_second=4,
                transient=True,
            )
            self._bar.add_task("", detail="")
            self._bar.start()
        self._bar.update(
            self._bar.task_ids[0],
            description=progress.label,
            completed=progress.done,
            total=progress.total,
            detail=progress.detail,
        )
        if progress.done >= progress.total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


def show(document: object, text: str, *, as_json: bool) -> None:
    print(json.dumps(document, indent=2, default=str) if as_json else text, flush=True)


def _scores(result: Result) -> dict[str, str]:
    accuracy = f"{result.test_accuracy:.2%} on test, {result.validation_accuracy:.2%} on validation"
    if result.test_perplexity is None:
        return {"Accuracy": accuracy, "Macro-F1": f"{result.test_macro_f1:.2%} on test"}
    bits = result.test_bits_per_byte
    return {
        "Loss": f"{result.test_loss:.4f} on test, {result.validation_loss:.4f} on validation",
        "Perplexity": f"{result.test_perplexity:,.2f} on test"
        + (f", which is {bits:.3f} bits a byte" if bits else ""),
    }


def describe_result(result: Result) -> str:
    devices = f"{result.devices} device{'s' * (result.devices > 1)}"
    speed = f"{result.examples_per_second:,.0f} images/s"
    if result.tokens_per_second:
        speed = f"{result.tokens_per_second:,.0f} tokens/s"
    rows = {
        "Experiment": f"{result.experiment}, on the data set {result.dataset}",
        **_scores(result),
        "Throughput": f"{speed} with {result.engine} on {devices}",
        "Time": f"{result.train_seconds:.1f} s for {result.steps:,} steps, "
        f"{result.compile_seconds:.1f} s compiling",
    }
    if result.flops_per_second:
        rows["Throughput"] += f", {result.flops_per_second / 1e9:,.1f} GFLOP/s"
    if profile := result.profile:
        rows["A step"] = ", ".join(
            f"{name} {1000 * seconds:,.2f} ms ({profile['shares'][name]:.1%})"
            for name, seconds in profile["step_seconds"].items()
        )
        rows["Trace"] = f"{result.run_dir}/{profile['trace']}"
    lines = [f"{name:<11} {text}" for name, text in rows.items()]
    return "\n".join([*lines, describe_links(result.to_json())])


def show_with_links(result: Mapping[str, Any], text: str, as_json: bool) -> None:
    show(result, f"\n{text}\n\n{describe_links(result)}", as_json=as_json)


def describe_links(result: Mapping[str, Any]) -> str:
    from meshrun.tracking.store import is_server

    rows = {"Run folder": result["run_dir"]}
    if report := result.get("report"):
        rows["Report"] = report
    if url := result.get("mlflow_charts_url") or result["mlflow_url"]:
        served = is_server(os.environ.get("MLFLOW_TRACKING_URI", ""))
        rows["MLflow"] = url if served else f"with `meshrun up` running, open {url}"
    else:
        rows["MLflow"] = "not delivered yet: run `meshrun sync`"
    return "\n".join(f"{name:<11} {text}" for name, text in rows.items())
