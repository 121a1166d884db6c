"""Be one host of a run that another process leads."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import FileLock, Timeout

from meshrun.errors import InputError, MeshrunError, Terminated
from meshrun.launch.crew import JOIN_SECONDS
from meshrun.launch.station import Site, Station
from meshrun.launch.watchdog import Clock, Sign
from meshrun.progress import log
from meshrun.training.board import Board, read_note
from meshrun.training.member import STOP_SIGNALS

_LOOK_SECONDS = 0.2


def serve(site: Site, host: int, address: str) -> None:
    """Until the run ends, and then as it did. A signal ends it after a checkpoint."""
    board, station = Board(site.run), Station(site, host, address)
    lead = _wait_for_lead(board)
    try:
        lock = FileLock(board.path / f"host-{host}.lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"--host {host}: another process is that host of this run.") from None
    log.info("Host %d of the run in %s. Host 0 shows its progress.", host, site.run)
    with lock, _noting_signals() as signals:
        try:
            ending = _follow(board, station, lead["stall_seconds"], signals)
        finally:
            station.leave("it was asked to end" if signals else "it lost the run's command")
    if ending["over"]:
        kind = InputError if ending["over"] == InputError.exit_status else MeshrunError
        raise kind(ending["reason"])


def _wait_for_lead(board: Board) -> dict[str, Any]:
    """The board may still show what an earlier command left, whose pulse does not change."""
    first, started = read_note(board.lead), time.monotonic()
    told = False
    while (lead := read_note(board.lead)) in ({}, first):
        waited = time.monotonic() - started
        if waited > JOIN_SECONDS:
            raise MeshrunError(
                f"host 0 did not start a run in {board.run} in {JOIN_SECONDS // 60} minutes. "
                "See what it has printed. That folder must be on a file system that all share."
            )
        if waited > 3 and not told:
            told = True
            log.info("Waiting for host 0 to start the run in %s.", board.run)
        time.sleep(_LOOK_SECONDS)
    return lead


def _follow(board: Board, station: Station, stall: float, signals: list[int]) -> dict[str, Any]:
    clock, pulse, order = Clock(), Sign(0), dict[str, Any]()
    while not signals:
        if board.order.exists():  # else the file system is away, and the pulse decides
            order = read_note(board.order)
        if "over" in order:
            station.end()
            return order
        if pulse.silence(read_note(board.lead) or None, clock.now()) > stall:
            raise MeshrunError(f"the run's command has given no sign of life for {stall:.0f} s.")
        station.follow(order)
        time.sleep(_LOOK_SECONDS)

    station.ask_to_stop()
    # Its own worker may be done while host 0 still writes, so it waits for the order to change.
    saving = station.can_save
    while saving and read_note(board.order) == order and signal.SIGINT not in signals[1:]:
        if pulse.silence(read_note(board.lead) or None, clock.now()) > 3:
            break
        station.follow(order)
        time.sleep(_LOOK_SECONDS)
    raise Terminated(signals[0])


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    seen: list[int] = []
    numbers = (*STOP_SIGNALS, signal.SIGINT)
    before = [signal.signal(number, lambda number, _: seen.append(number)) for number in numbers]
    try:
        yield seen
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
