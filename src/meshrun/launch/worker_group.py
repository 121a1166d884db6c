"""Coordinate a run's hosts: post the job, check that they agree, and watch them to the end."""

import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from itertools import count
from typing import Any, NamedTuple

from meshrun.errors import InputError, MeshrunError
from meshrun.formats.host_files import Attempt, HostFiles, read_message, refresh, write_heartbeat
from meshrun.formats.run_folder import RunFolder
from meshrun.launch.relay import Relay, relaying
from meshrun.launch.supervisor import Supervisor
from meshrun.launch.watchdog import Clock, HostLost, Watchdog
from meshrun.progress import log

JOIN_SECONDS = 1800
_POLL_SECONDS = 0.1
_STEADY_POLL_SECONDS = 0.5  # on a CPU, each poll takes time from the steps
_GLANCES = 4  # at the reply, between two polls
_IDLE = {"idle": True}  # an empty order would look like one that could not be read

# Called while hosts are missing, with their numbers and the seconds waited.
OnMissing = Callable[[list[int], float], None]


class Preempted(HostLost):
    """A host was asked to end, and all have saved their work."""


class Done(NamedTuple):
    result: Any  # host 0's
    peak_memory_bytes: int  # of all hosts


def waiting_to_join() -> OnMissing:
    logged: set[tuple[int, ...]] = set()

    def on_missing(missing: list[int], seconds: float) -> None:
        who = f"host{'s' * (len(missing) > 1)} {', '.join(map(str, missing))}"
        if seconds > JOIN_SECONDS:
            raise MeshrunError(
                f"{who} did not join in {JOIN_SECONDS // 60} minutes. Run `meshrun join` on "
                "each host, with the same run folder, on a file system that all share."
            )
        if seconds > 3 and tuple(missing) not in logged:
            logged.add(tuple(missing))
            log.info("Waiting for %s to join.", who)

    return on_missing


class WorkerGroup:
    def __init__(
        self,
        files: HostFiles,
        processes: int,
        stall_seconds: float,
        supervisors: Sequence[Supervisor],
        on_missing: OnMissing,
        facts: Mapping[str, Any],
    ) -> None:
        """`supervisors` are those of the hosts that this process runs itself."""
        self._files, self._processes, self._stall = files, processes, stall_seconds
        self._supervisors, self._on_missing = supervisors, on_missing
        self._facts = json.loads(json.dumps(facts))  # as the hosts' own will be read back
        self._order: dict[str, Any] = {}

    @contextmanager
    def opened(self) -> Iterator["WorkerGroup"]:
        """Other hosts serve for as long as the block lasts, and exit with its outcome."""
        files, over = self._files, threading.Event()
        files.clear()
        files.reserve()
        self._post_order(_IDLE)

        def heartbeat() -> None:
            path, command_id = files.command_heartbeat, uuid.uuid4().hex
            for beat in count():
                write_heartbeat(path, life=command_id, beat=beat, stall_seconds=self._stall)
                if over.wait(0.5):
                    return

        threading.Thread(target=heartbeat, daemon=True).start()
        ending: dict[str, Any] = {"over": 0}
        try:
            yield self
        except BaseException as error:
            reason = str(error) if isinstance(error, MeshrunError) else "the run was stopped."
            ending = {"over": getattr(error, "exit_status", 1), "reason": reason}
            raise
        finally:
            files.release_reserve()
            with suppress(OSError):
                self._post_order(ending)
            over.set()

    def work(
        self, job: str, arguments: Mapping[str, Any], watch: Callable[[], None] = lambda: None
    ) -> Done:
        """One attempt at a worker's job, on every host. An interruption first saves the work."""
        attempt = Attempt(self._files, f"attempt-{uuid.uuid4().hex[:8]}")
        attempt.path.mkdir()
        with relaying(RunFolder(self._files.run)) as relay:
            order = {"job": job, "arguments": arguments, "events": relay.path.name}
            replies = self._attempt(attempt, order, relay, watch)
        if "stopped" in replies[0]:
            raise Preempted(f"a host was asked to end, at step {replies[0]['stopped']:,}.")
        messages = [read_message(attempt.process(host)) for host in range(self._processes)]
        return Done(replies[0]["result"], sum(message.get("peak", 0) for message in messages))

    def _attempt(
        self, attempt: Attempt, order: dict[str, Any], relay: Relay, watch: Callable[[], None]
    ) -> list[dict[str, Any]]:
        def relay_and_watch() -> None:
            relay.catch_up()
            watch()

        watchdog = None
        try:
            self._post_order(order | {"attempt": attempt.name, "processes": self._processes})
            hosts = self._rendezvous(attempt)
            self._files.post(attempt.members, {"hosts": hosts})
            watchdog = Watchdog(attempt, hosts, self._stall)
            return self._follow(attempt, watchdog, relay_and_watch)
        except BaseException as error:
            interrupted = not isinstance(error, Exception)
            if interrupted and watchdog and order["job"] == "train":
                self._stop(attempt, watchdog)
            raise
        finally:
            self._post_order(_IDLE)
            refresh(self._files.run)  # for the files that host 0 has written

    def _post_order(self, order: dict[str, Any]) -> None:
        for supervisor in reversed(self._supervisors):  # the others would abort without host 0
            supervisor.end()
        self._order = order
        self._files.post(self._files.order, order)

    def _rendezvous(self, attempt: Attempt) -> list[dict[str, Any]]:
        clock, hosts = Clock(), range(self._processes)
        while True:
            for supervisor in self._supervisors:
                supervisor.follow(self._order)
            registered = [read_message(attempt.registration(host)) for host in hosts]
            if all(registered):
                _check_agreement(registered, self._facts)
                return [entry | {"facts": None} for entry in registered]
            self._on_missing([host for host in hosts if not registered[host]], clock.now())
            time.sleep(_POLL_SECONDS)

    def _follow(
        self, attempt: Attempt, watchdog: Watchdog, watch: Callable[[], None]
    ) -> list[dict[str, Any]]:
        while True:
            for supervisor in self._supervisors:
                supervisor.follow(self._order)
            try:
                replies = watchdog.replies()
            finally:
                watch()
            if replies:
                return replies
            for _ in range(_GLANCES):
                time.sleep(
                    (_STEADY_POLL_SECONDS if watchdog.is_steady else _POLL_SECONDS) / _GLANCES
                )
                if self._processes == 1 and attempt.reply(0).exists():
                    break

    def _stop(self, attempt: Attempt, watchdog: Watchdog) -> None:
        if not (watchdog.has_trained or self._has_steps_since_heartbeat(watchdog)):
            return
        log.info("Stopping, with a checkpoint. A second signal stops at once.")
        try:
            attempt.stop.touch()
            if step := self._follow(attempt, watchdog, lambda: None)[0].get("stopped"):
                log.info("Saved step %s. --resume goes on from there.", f"{step:,}")
        except (MeshrunError, OSError) as error:
            log.warning("No checkpoint was made: %s", error)

    def _has_steps_since_heartbeat(self, watchdog: Watchdog) -> bool:
        time.sleep(0.7)
        with suppress(MeshrunError):
            watchdog.replies()
        return watchdog.has_trained


def _check_agreement(registered: list[dict[str, Any]], facts: Mapping[str, Any]) -> None:
    """Every host must match the command's `facts`, from which the run's record was made."""
    differences = [
        f"\n  {name}: host {host} ({entry['name']}) has {json.dumps(entry['facts'].get(name))}, "
        f"and the run has {json.dumps(facts.get(name))}"
        for host, entry in enumerate(registered)
        for name in sorted({*facts, *entry["facts"]})
        if entry["facts"].get(name) != facts.get(name)
    ]
    if differences:
        raise InputError(
            f"the hosts disagree:{''.join(differences[:20])}\n"
            "Give every host the same params.yaml, overrides, data, code and packages."
        )
    if len({entry["name"] for entry in registered}) > 1:
        for host, entry in enumerate(registered):
            if ip_address(entry["address"]).is_loopback:
                raise InputError(
                    f"the name of host {host}, {entry['name']}, resolves to {entry['address']}, "
                    "which no other can reach. Give it --address, or MESHRUN_ADDRESS."
                )
