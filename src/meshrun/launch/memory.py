"""The peak of a process tree's anonymous memory, which leaves out mapped data and libraries."""

from contextlib import suppress

import psutil


class MemoryPeak:
    def __init__(self) -> None:
        self.bytes = 0

    def sample(self, process_id: int) -> None:
        """Count the processes under `process_id`."""
        with suppress(psutil.Error):  # one has just ended
            usages = [p.memory_info() for p in psutil.Process(process_id).children(recursive=True)]
            # Only Linux says how much of the resident memory is backed by files.
            self.bytes = max(self.bytes, sum(u.rss - getattr(u, "shared", 0) for u in usages))
