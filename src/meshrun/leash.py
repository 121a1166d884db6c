"""Run a command so that it cannot outlive its owner: `python leash.py GRACE_SECONDS COMMAND...`.

The owner holds the other end of this process's standard input, which closes when it lets go or
dies, even by SIGKILL. The command's whole process group is then ended. This works alike on Linux
and macOS, and for commands that know nothing of it. It uses only the standard library.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress


def main(grace_seconds: float, command: list[str]) -> None:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    over = threading.Event()

    def end_after(wait: Callable[[], object]) -> None:
        wait()
        over.set()

    for wait in (lambda: os.read(0, 1), child.wait):
        threading.Thread(target=end_after, args=[wait], daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: over.set())
    over.wait()

    deadline = time.monotonic() + grace_seconds
    with suppress(ProcessLookupError, PermissionError):  # the group is empty, or only zombies
        os.killpg(child.pid, signal.SIGTERM)
        while time.monotonic() < deadline:
            os.killpg(child.pid, 0)
            time.sleep(0.02)
        os.killpg(child.pid, signal.SIGKILL)
    status = child.wait()
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main(float(sys.argv[1]), sys.argv[2:])
