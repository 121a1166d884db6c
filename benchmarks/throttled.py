"""`python throttled.py SHARE COMMAND...` runs the command for that share of every 25 ms."""

import signal
import subprocess
import sys
import time


def main(share: float, command: list[str]) -> int:
    child = subprocess.Popen(command)
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    started, stopped = time.perf_counter(), 0.0
    while child.poll() is None:
        time.sleep(0.025 * share)
        child.send_signal(signal.SIGSTOP)
        now = time.perf_counter()
        # Sleeps overshoot, so each pause makes up for those before it.
        time.sleep(max(0, ((1 - share) * (now - started) - stopped) / share))
        stopped += time.perf_counter() - now
        child.send_signal(signal.SIGCONT)
    return child.returncode


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
