"""One host of a run: it starts and ends its worker as the order file says."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshrun.errors import InputError
from meshrun.files import sha256_of
from meshrun.formats.host_files import Attempt, HostFiles, Membership, read_message, refresh
from meshrun.formats.record import Settings
from meshrun.formats.run_folder import RunFolder
from meshrun.hardware.devices import cpu_cores
from meshrun.launch.kept_worker import KeptWorker
from meshrun.launch.local import WorkerSpec, started_worker
from meshrun.launch.memory import MemoryPeak

LOOPBACK = "127.0.0.1"
_ENGINE_KEYS = ("mesh", "batch_axes", "matmul_precision")  # what an engine is started with


@dataclass(frozen=True)
class HostSetup:
    """What may differ from one host to the next."""

    run: Path
    workspace: Path
    python: str
    paths: dict[str, str | None]  # the worker's arguments
    facts: dict[str, Any]  # settings, data and versions, which must be equal on all hosts
    kept: KeptWorker | None = None  # for a local run of one process, instead of a new worker


def own_address() -> str:
    """Where the other hosts reach this one."""
    name = os.environ.get("MESHRUN_ADDRESS") or socket.gethostname()
    try:
        _free_ports(address := socket.gethostbyname(name))
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"this host cannot listen on {name!r} ({error}). Give an IPv4 address of its own "
            "with --address, or in MESHRUN_ADDRESS."
        ) from None
    return address


def name_of(host: int, registration: dict[str, Any]) -> str:
    return f"host {host} ({registration['name']}, {registration['address']})"


def _free_ports(address: str) -> list[int]:
    with socket.create_server((address, 0)) as one, socket.create_server((address, 0)) as other:
        return [one.getsockname()[1], other.getsockname()[1]]


def _unedited(workspace: Path, digests: dict[str, str]) -> bool:
    try:
        return all(sha256_of(workspace / name) == digest for name, digest in digests.items())
    except OSError:
        return False


class Supervisor:
    def __init__(self, setup: HostSetup, host: int, address: str) -> None:
        self._setup, self._host, self._address = setup, host, address
        self._files, self._stack = HostFiles(setup.run), ExitStack()
        self._attempt: Attempt | None = None
        self._worker: subprocess.Popen[bytes] | None = None
        self._over = False  # whether this host's part in the attempt has ended

    def follow(self, order: dict[str, Any]) -> None:
        """Call it several times a second."""
        if order.get("attempt") != (self._attempt and self._attempt.name):
            self.end()
            if "attempt" in order:
                self._register(Attempt(self._files, order["attempt"]), order["processes"])
        if not self._attempt or self._over:
            return
        if self._worker:
            self._monitor(self._attempt, self._worker)
        elif members := read_message(self._attempt.members):
            self._start(self._attempt, order, members["hosts"])

    @property
    def can_save(self) -> bool:
        """Whether its worker has trained, and not yet ended."""
        attempt = self._attempt
        return bool(
            attempt
            and not self._over
            and read_message(attempt.heartbeat(self._host)).get("ticks")
            and not read_message(attempt.reply(self._host))
        )

    def ask_to_stop(self) -> None:
        if self._attempt:
            with suppress(OSError):
                self._attempt.stop.touch()

    def leave(self, why: str) -> None:
        """Stop in the middle of an attempt, and report why."""
        if self._attempt and not self._over:
            with suppress(OSError):
                self._files.post(self._attempt.process(self._host), {"left": why})
        self.end()

    def end(self) -> None:
        self._stack.close()
        self._attempt, self._worker, self._over = None, None, False

    def _register(self, attempt: Attempt, processes: int) -> None:
        self._attempt = attempt
        if read_message(attempt.members):  # the others began with an earlier process of this host
            self._files.post(attempt.process(self._host), {"left": "it was restarted"})
            self._over = True
            return
        registration = {
            "name": socket.gethostname(),
            "address": self._address,
            "ports": _free_ports(self._address) if processes > 1 else [0, 0],
            "facts": self._setup.facts,
        }
        self._files.post(attempt.registration(self._host), registration)

    def _start(self, attempt: Attempt, order: dict[str, Any], hosts: list[dict[str, Any]]) -> None:
        setup, folder = self._setup, RunFolder(self._setup.run)
        # The worker reads what other machines have written: the record, the model, a checkpoint.
        refresh(folder.path)
        refresh(folder.checkpoints)
        record = folder.read_record()
        apart = len({host["address"] for host in hosts}) > 1
        group = Membership(
            host=self._host,
            attempt=attempt.name,
            addresses=[f"{host['address']}:{host['ports'][0]}" for host in hosts],
            names=[name_of(at, host) for at, host in enumerate(hosts)],
            ping_address=(hosts[0]["address"], hosts[0]["ports"][1]) if apart else None,
        )
        # A builder may read files next to it. A saved model needs only the run's copy of the code.
        in_workspace = order["job"] != "evaluate" and _unedited(setup.workspace, record.code)
        code = setup.workspace if in_workspace else folder.code
        settings = record.settings
        sharing = len(hosts) if settings.launcher == "local" else 1
        spec = WorkerSpec(
            settings.engine,
            settings.accelerator,
            setup.python,
            code if record.code else None,
            setup.workspace,
            cores=max(1, cpu_cores() // sharing),
            env=self._own_gpus(settings, hosts),
            grace_seconds=0,  # a stop with a checkpoint is asked for through the host files
            remat=bool(settings.remat),
        )
        events = os.devnull if self._host else str(self._files.path / order["events"])
        arguments = {"paths": setup.paths | {"events": events}, **order["arguments"]}
        request = {"job": order["job"], "arguments": arguments, "group": group.to_json()}
        self._peak, self._sampled, self._posted = MemoryPeak(listed_every=20), 0.0, 0
        reply, log = attempt.reply(self._host), folder.log_of(self._host)
        if setup.kept and record.code and order["job"] == "evaluate":
            setup.kept.close()  # a new process shows what the user's code does not save
        if setup.kept:
            engine = (
                [record.experiment[key] for key in _ENGINE_KEYS],
                bool(record.module),
                record.code,
            )
            worker = setup.kept.started(request, spec, reply, log, engine)
        else:
            worker = started_worker(request, spec, reply, log)
        self._worker = self._stack.enter_context(worker)

    def _own_gpus(self, settings: Settings, hosts: list[dict[str, Any]]) -> dict[str, str]:
        """Processes on one machine divide its GPUs."""
        here = [at for at, host in enumerate(hosts) if host["name"] == hosts[self._host]["name"]]
        each = settings.devices // settings.processes
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else list(map(str, range(each * len(here))))
        if settings.accelerator != "gpu" or len(here) == 1 or len(names) < each * len(here):
            return {}  # too few visible GPUs means that each process was already given its own
        first = here.index(self._host) * each
        return {"CUDA_VISIBLE_DEVICES": ",".join(names[first : first + each])}

    def _monitor(self, attempt: Attempt, worker: subprocess.Popen[bytes]) -> None:
        if (status := worker.poll()) is not None:
            self._over = True
            self._files.post(attempt.process(self._host), {"peak": self._posted, "status": status})
        elif time.monotonic() - self._sampled > 0.2:
            self._sampled = time.monotonic()
            self._peak.sample(worker.pid)
            if self._peak.bytes > 1.005 * self._posted:
                self._posted = self._peak.bytes
                self._files.post(attempt.process(self._host), {"peak": self._posted})
