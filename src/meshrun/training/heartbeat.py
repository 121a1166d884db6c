"""A worker's heartbeat: it reports liveness and progress, and picks up requests to stop."""

import signal
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count

from meshrun.formats.host_files import STOP_SIGNALS, Attempt, write_heartbeat

_BEAT_SECONDS = 0.5


class Stopped(Exception):
    """Training ended on request, with a checkpoint."""

    def __init__(self, step: int) -> None:
        self.step = step


class Heartbeat:
    def __init__(self, host: int = 0, attempt: str = "only", names: Sequence[str] = ()) -> None:
        self.host, self.attempt, self.names = host, attempt, names
        self.stop_asked = False
        self._ticks, self._steady, self._reached = 0, False, 0
        self.ended = threading.Event()

    def tick(self) -> None:
        """A batch is done, and the next is due soon."""
        self._ticks += 1
        self._steady = True

    def expect_pause(self) -> None:
        """What comes next may take long, as compiling does."""
        self._steady = False

    def listen_for_signals(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "stop_asked", True))

    def report_to(self, attempt: Attempt, ping_address: tuple[str, int] | None) -> None:
        threading.Thread(target=self._beat, args=[attempt], daemon=True).start()
        if ping_address:
            work = self._ping if self.host else self._answer_pings
            threading.Thread(target=work, args=[tuple(ping_address)], daemon=True).start()

    def _beat(self, attempt: Attempt) -> None:
        for beat in count():
            status = {"ticks": self._ticks, "steady": self._steady, "reached": self._reached}
            write_heartbeat(attempt.heartbeat(self.host), beat=beat, **status)
            with suppress(OSError):
                if attempt.stop in attempt.path.iterdir():
                    self.stop_asked = True
            if self.ended.wait(_BEAT_SECONDS):
                return

    def _ping(self, ping_address: tuple[str, int]) -> None:
        while True:
            with suppress(OSError), socket.create_connection(ping_address, timeout=2):
                self._reached += 1
            time.sleep(1)

    def _answer_pings(self, ping_address: tuple[str, int]) -> None:
        with socket.create_server(ping_address, backlog=4096) as server:
            while True:
                with suppress(OSError):
                    server.accept()[0].close()
