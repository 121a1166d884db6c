"""Write checkpoints in a thread, while training goes on."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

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

    def save(self, position: Position, pieces: list[Piece]) -> None:
        """Call `wait` before `pieces` are copied, so that memory holds one copy at a time."""
        self._step = position.step
        self._writing = self._thread.submit(self._write, position, pieces)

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

    def _write(self, position: Position, pieces: list[Piece]) -> None:
        draft = self._folder.checkpoints / f".draft-{self._heartbeat.attempt}-{position.step}"
        checkpoints.write_shards(draft, self._heartbeat.host, pieces)
        if self._heartbeat.host:
            return
        wanted = {checkpoints.index_of(draft, host) for host in range(self._hosts)}
        while not wanted <= set(draft.iterdir()):  # not `exists`: NFS caches a missing name
            time.sleep(0.02)
        # This fails if the command has taken the file away, and with it this worker's last events.
        refresh(self._folder.events.path.parent)
        flush_to_disk(self._folder.events.path)
        checkpoints.commit(draft, self._hosts, position)
