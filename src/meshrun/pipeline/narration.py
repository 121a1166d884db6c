"""Tell the user what a worker's events say."""

from meshrun import progress
from meshrun.progress import log
from meshrun.training.events import Event, EventLog


class Narrator:
    def __init__(self, events: EventLog) -> None:
        self._events = events
        self._offset = events.path.stat().st_size
        self._last_step = 0

    def catch_up(self) -> None:
        for event, self._offset in self._events.since(self._offset):  # noqa: B020
            self._tell(event)

    def _tell(self, event: Event) -> None:
        if event["event"] == "compiled":
            self._last_step = event["last_step"]
            log.info("Compiled in %.1f s.", event["compile_seconds"])
        elif "throughput" in event:
            detail = (
                f"epoch {event['epoch']}, step {event['step']}/{self._last_step}, "
                f"loss {event['loss']:.4f}, {event['throughput']:,.0f} images/s"
            )
            progress.report("train", event["step"], self._last_step, detail)
        elif event["event"] == "epoch":
            log.info(
                "Epoch {epoch}: training loss {train_loss:.4f}, accuracy {train_accuracy:.2%}; "
                "validation loss {validation_loss:.4f}, "
                "accuracy {validation_accuracy:.2%}".format_map(event)
            )
