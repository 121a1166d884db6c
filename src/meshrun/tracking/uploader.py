"""Deliver a run while it goes on, in a thread, so that MLflow can never hold training up."""

import contextvars
import threading
import time
from collections.abc import Callable

from meshrun.errors import MeshrunError
from meshrun.privacy import redact
from meshrun.progress import log
from meshrun.tracking.delivery import Delivery

_INTERVAL_SECONDS = (2, 10)  # at first, and at the most: a call costs as much as hundreds of points
_STALL_SECONDS = 120
_ANNOUNCER_SECONDS = 10


class Uploader:
    def __init__(self, delivery: Delivery, on_tracked: Callable[[str], None] | None) -> None:
        self._delivery, self._on_tracked = delivery, on_tracked
        self._closing = threading.Event()
        self._failure: str | None = None
        self._announcer: threading.Thread | None = None
        self._thread = in_background(self._work)

    def close(self) -> None:
        """Deliver the rest for as long as that makes progress. Warn if any is left."""
        self._closing.set()
        self._delivery.due.set()
        delivery, sent = self._delivery, None
        # An upload has a timeout of its own, in proportion to its size.
        while self._thread.is_alive() and (delivery.uploading or sent != delivery.progress):
            sent = delivery.progress
            self._thread.join(_STALL_SECONDS)
        if self._announcer:
            self._announcer.join(_ANNOUNCER_SECONDS)
        if self._failure or self._thread.is_alive():
            log.warning(
                "MLflow at %s does not have all of this run. The run folder does: "
                "`meshrun sync` delivers it.",
                self._delivery.store.name,
            )

    def _work(self) -> None:
        started, (shortest, longest) = time.monotonic(), _INTERVAL_SECONDS
        while not self._closing.is_set():
            self._push()
            self._delivery.due.wait(min(longest, max(shortest, (time.monotonic() - started) / 3)))
            self._delivery.due.clear()
        self._push()

    def _push(self) -> None:
        try:
            self._delivery.push()
        except Exception as error:  # whatever MLflow, its database or the network raise
            if not self._failure:
                log.warning("Training goes on without MLflow for now: %s", explain(error))
            self._failure = explain(error)
        else:
            self._failure = None
        if self._delivery.url and not self._announcer:
            # The callback may block on Prefect, which must not delay the delivery.
            self._announcer = in_background(self._announce)

    def _announce(self) -> None:
        try:
            if self._on_tracked:
                self._on_tracked(str(self._delivery.url))
        except Exception as error:  # whatever the callback raises
            log.warning("Could not pass on the link to MLflow: %s", explain(error))


def in_background(work: Callable[[], None]) -> threading.Thread:
    # With the caller's context, warnings and the link reach the right Prefect run.
    thread = threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True)
    thread.start()
    return thread


def explain(error: Exception) -> str:
    if isinstance(error, MeshrunError):
        return str(error)
    return redact(str(error) or type(error).__name__).splitlines()[0][:300]
