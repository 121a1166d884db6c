"""events.jsonl: one JSON object a line, only ever appended to. docs/runs.md lists the events."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Event = dict[str, Any]


class EventLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, event: str, **fields: Any) -> None:
        line = json.dumps(
            {"event": event, **fields, "time": round(time.time(), 3)}, allow_nan=False
        )
        with self.path.open("ab") as stream:
            stream.write(line.encode() + b"\n")

    def since(self, offset: int) -> Iterator[tuple[Event, int]]:
        """Each whole event after the byte `offset`, with the offset of the next."""
        with self.path.open("rb") as stream:
            stream.seek(offset)
            while (line := stream.readline()).endswith(b"\n"):
                offset += len(line)
                yield json.loads(line), offset

    def of_kind(self, kind: str) -> Iterator[Event]:
        return (event for event, _ in self.since(0) if event["event"] == kind)

    def last(self, kind: str) -> Event | None:
        found = None
        for found in self.of_kind(kind):  # noqa: B007 - the last one is wanted
            pass
        return found

    def mend(self) -> None:
        """Drop the half line that a killed writer may have left."""
        with self.path.open("r+b") as stream:
            whole = sum(len(line) for line in stream if line.endswith(b"\n"))
            stream.truncate(whole)
