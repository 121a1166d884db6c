"""Any image-classification data set of TensorFlow Datasets."""

import hashlib
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from meshrun.config.workspace import Workspace
from meshrun.data.download import is_offline
from meshrun.data.images.examples import Example, Listing
from meshrun.data.images.photos import Form
from meshrun.data.sources.own import Photos, Text
from meshrun.data.sources.source import Profile
from meshrun.data.storage import files_at
from meshrun.data.storage.identities import identities
from meshrun.data.storage.pack import Pack
from meshrun.errors import InputError, TransientError
from meshrun.process import child_process, tail
from meshrun.progress import log


class Tfds(Photos):
    name: Text
    manual_dir: Text | None = None
    data_dir: Text | None = None
    verify_checksums: bool = True

    @property
    def may_change(self) -> bool:
        """TFDS gives a changed data set a new version; nobody does that for the user's files."""
        return bool(self.manual_dir) and not self.verify_checksums

    def download(self, workspace: Workspace) -> None:
        self._exported(workspace)

    def profile(self, workspace: Workspace) -> Profile:
        about = self._pack(workspace).about() or self._run_export(workspace, None)
        return Profile(self.form(about["shape"]).shape, len(about["classes"]), None)

    def form_in(self, workspace: Workspace) -> Form:
        return self.form(self._pack(workspace).about()["shape"])

    def listing(self, workspace: Workspace, *, fresh: bool = False) -> Listing:
        pack = self._exported(workspace, fresh)
        about, listing = pack.about(), Listing()
        for file in pack.files(lambda: self._exported(workspace, fresh=True)):
            split, label, name = file.name.split("/", 2)
            example = Example(f"{split}/{name}", about["classes"][int(label)], split)
            listing.photos.append((example, file))
        listing.warnings = about["warnings"]
        return listing

    def _pack(self, workspace: Workspace) -> Pack:
        origin = ["tfds", self.name, self.manual_dir, self.data_dir, self.verify_checksums]
        return Pack.of(origin, workspace)

    def _exported(self, workspace: Workspace, fresh: bool = False) -> Pack:
        pack = self._pack(workspace)
        own = files_at(self.manual_dir or "", workspace) if self.may_change else []
        stamp = hashlib.sha256(repr(identities(own, workspace)).encode()).hexdigest()
        if fresh or pack.about().get("stamp") != stamp:
            self._run_export(workspace, pack, stamp)
        return pack

    def _run_export(self, workspace: Workspace, pack: Pack | None, stamp: str = "") -> Any:
        """Describe the data set, and write its images to `pack`. TFDS runs in a subprocess."""
        if not (find_spec("tensorflow_datasets") and find_spec("tensorflow")):
            raise InputError(
                "`source: tfds` needs the extra meshrun[tfds]. Install it, or run `make setup-all`."
            )
        output = workspace.state("logs") / "tfds.log"
        output.parent.mkdir(exist_ok=True)
        output.unlink(missing_ok=True)
        if pack:
            log.info("TensorFlow Datasets is building %s. Its progress is in %s", self.name, output)
        with workspace.scratch() as scratch:
            data_dir = self.data_dir or os.environ.get("TFDS_DATA_DIR")
            if data_dir and "://" not in data_dir:
                data_dir = str(workspace.locate(data_dir))
            request = {
                "name": self.name,
                "data_dir": data_dir or str(Path(scratch, "data")),
                "manual_dir": self._manual_dir(workspace) if pack else None,
                "verify_checksums": self.verify_checksums,
                "stamp": stamp,
                "offline": is_offline(),
                "pack": pack and str(pack.folder),
            }
            reply = Path(scratch, "reply.json")
            command = [sys.executable, "-P", "-m", "meshrun.data.tfds_export", json.dumps(request)]
            env = {"CUDA_VISIBLE_DEVICES": "", "TPU_SKIP_MDS_QUERY": "1"}
            env |= {} if "://" in (data_dir or "") else {"NO_GCE_CHECK": "true"}
            with child_process([*command, reply], output, env=env) as process:
                process.wait()
            if not reply.exists():
                raise TransientError(f"TensorFlow Datasets ended early:\n{tail(output)}")
            answer = json.loads(reply.read_bytes())
        if "error" in answer:
            raise (TransientError if answer["transient"] else InputError)(answer["error"])
        return answer

    def _manual_dir(self, workspace: Workspace) -> str | None:
        if self.manual_dir:
            if not (folder := workspace.locate(self.manual_dir)).is_dir():
                raise InputError(f"manual_dir: there is no folder {folder}.")
            return str(folder)
        mirror = os.environ.get("MESHRUN_MIRROR")
        folder = Path(mirror or "", self.name.partition(":")[0].partition("/")[0]).expanduser()
        return str(folder.absolute()) if mirror and folder.is_dir() else None
