"""Write checkpoints. Training waits until the system has the values, and not for the disk."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from meshrun.files import flush_to_disk
from meshrun.formats import checkpoints
from meshrun.formats.checkpoints import Checkpoint, Piece, Position
from meshrun.formats.host_files import refresh
from meshrun.formats.run_folder import RunFolder
from meshrun.training.heartbeat import Heartbeat


class Saver:
    def __init__(self, folder: RunFolder, heartbeat: Heartbeat, hosts: int, step: int) -> None:
        """`step` is that of the checkpoint which the run starts from, or 0."""
        self._folder, self._heartbeat, self._hosts, self._step = folder, heartbeat, hosts, step
        self._thread = ThreadPoolExecutor(1, "saver")
        self._writing: Future[None] | None = None

    def is_unsaved(self, step: int) -> bool:
        return step != self._step

    def save(self, position: Position, pieces: Iterable[Piece]) -> None:
        self.wait()
        self._step = position.step
        draft = self._folder.checkpoints / f".draft-{self._heartbeat.attempt}-{position.step}"
        finish = checkpoints.begin_shards(draft, self._heartbeat.host, pieces)
        self._writing = self._thread.submit(self._finish, position, draft, finish)

    def raise_failure(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        if writing := self._writing:
            self._writing = None
            writing.result()

    def close(self) -> None:
        """Wait for the thread, whatever becomes of its checkpoint."""
        self._thread.shutdown()

    def last(self) -> Checkpoint:
        """The latest checkpoint. Only for host 0, which commits it."""
        self.wait()
        return Checkpoint(checkpoints.path_of(self._folder.checkpoints, self._step))

    def _finish(self, position: Position, draft: Path, finish_shards: Callable[[], None]) -> None:
        finish_shards()
        if self._heartbeat.host:
            return
        wanted = {checkpoints.index_of(draft, host) for host in range(self._hosts)}
        while not wanted <= set(draft.iterdir()):  # not `exists`: NFS caches a missing name
            time.sleep(0.02)
        # This fails if the command has taken the file away, and with it this worker's last events.
        refresh(self._folder.events.path.parent)
        flush_to_disk(self._folder.events.path)
        checkpoints.commit(draft, self._hosts, position)
