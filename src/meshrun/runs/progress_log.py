"""Show a worker's events to the user, as log lines and progress bars."""

from meshrun import progress
from meshrun.formats import events
from meshrun.formats.event_log import EventLog
from meshrun.progress import log


class ProgressLog:
    def __init__(
        self, event_log: EventLog, by_device: bool, tokens_a_row: float | None = None
    ) -> None:
        self._tokens_a_row = tokens_a_row
        self._events, self._by_device = event_log, by_device
        self._offset = event_log.path.stat().st_size
        self._devices: list[str] = []
        self._last_step, self._by_step = 0, False

    def catch_up(self) -> None:
        for event, self._offset in self._events.since(self._offset):  # noqa: B020
            self._show(event)

    def _show(self, event: events.Event) -> None:
        match event:
            case events.Compiled():
                self._last_step, self._devices = event.last_step, event.device_names
                log.info("Compiled in %.1f s.", event.compile_seconds)
            case events.Extracting(done=done, total=total):
                progress.report("features", done, total, f"{done:,} of {total:,} new images")
            case events.Extracted(features_computed=new, features_cached=cached):
                log.info(f"Features: {new:,} computed, {cached:,} from the cache.")
            case events.Lagging():
                log.warning("%s", event.warning)
            case events.Trained():
                if event.steps < self._last_step:
                    log.info("Stopped early, after %s.", self._name(event.epochs, event.steps))
                if event.kept_earlier:
                    kept = self._name(event.kept_epoch, event.kept_step)
                    log.info("Kept %s, the best on validation.", kept)
            case events.StepEnded(throughput=float()) if self._by_device:
                for device in self._devices:
                    log.info(
                        f"Device={device} Epoch={event.epoch} Step={event.step} "
                        f"Loss={event.loss:.5f} Rate={event.rate:.2f} "
                        f"GlobalRate={event.global_rate:.2f}"
                    )
            case events.StepEnded(throughput=float()):
                speed, unit = event.throughput or 0, "tokens" if self._tokens_a_row else "images"
                detail = (
                    f"epoch {event.epoch}, step {event.step}/{self._last_step}, "
                    f"loss {event.loss:.4f}, {speed * (self._tokens_a_row or 1):,.0f} {unit}/s"
                )
                if (norm := event.scores.get(events.GRADIENT_NORM)) is not None:
                    detail += f", gradient norm {norm:.3g}"
                progress.report("train", event.step, self._last_step, detail)
            case events.EpochEnded():
                self._by_step = bool(event.by_step)
                scores = (
                    "training loss {train_loss:.4f}, accuracy {train_accuracy:.2%}; "
                    "validation loss {validation_loss:.4f}, accuracy {validation_accuracy:.2%}"
                )
                name = self._name(event.epoch, event.step).capitalize()
                log.info("%s: %s", name, scores.format_map(event.scores))

    def _name(self, epoch: int, step: int | None) -> str:
        return f"step {step}" if self._by_step else f"epoch {epoch}"
