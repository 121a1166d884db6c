"""Run as a program in a workspace: `meshrun.clean`, killed before each change that it makes.

The workspace is put back before each kill, and after it the next clean has to finish the job.
Arguments: clean's keywords as JSON, and the stride through the changes.
"""

import gc
import json
import os
import shutil
import signal
import sys
import traceback
from itertools import count
from pathlib import Path

import meshrun

CHANGES = ("os.remove", "os.rename", "os.rmdir", "os.mkdir")
PARTS = ("runs", "mlartifacts", ".meshrun")


def in_a_process(action, kill_at=None):
    """Returns whether it was killed. A fork saves importing MLflow again."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return bool(status)
    changes = count()

    def hook(event, arguments):
        if event in CHANGES and next(changes) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    try:
        action()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def paths(*folders):
    return {path for folder in folders for path in Path(folder).rglob("*")}


def state():
    return {path for path in paths(*PARTS) if path.suffix != ".lock" and path.name != "removing"}


def own_files(run):
    return {path for path in paths(run) if len(path.relative_to(run).parts) == 1 and path.is_file()}


def copy(source, target):
    for part in PARTS:
        shutil.rmtree(target / part, ignore_errors=True)
        shutil.copytree(source / part, target / part, symlinks=True, copy_function=os.link)
    shutil.copyfile(source / "mlflow.db", target / "mlflow.db")


def main():
    options, stride = json.loads(sys.argv[1]), int(sys.argv[2])
    here, saved = Path.cwd(), Path.cwd().with_name("saved")
    meshrun.clean(**options)
    copy(here, saved)
    whole = {row["run_dir"]: own_files(row["run_dir"]) for row in meshrun.list_runs()}
    gc.freeze()

    def clean():
        meshrun.clean(**options, yes=True)

    in_a_process(clean)
    expected = state()
    for step in count(0, stride):
        copy(saved, here)
        if not in_a_process(clean, kill_at=step):
            return print(step // stride)
        listed = meshrun.list_runs()
        for row in listed:
            assert own_files(row["run_dir"]) >= whole[row["run_dir"]], (step, row)
            for checkpoint in Path(row["run_dir"]).glob("checkpoints/step-*"):
                assert len(paths(checkpoint)) == 3, (step, checkpoint)
        if len(listed) < len(whole) and not options.get("checkpoints"):
            in_a_process(lambda: meshrun.clean(yes=True))  # with no run chosen
            for folder in map(Path, whole.keys() - {row["run_dir"] for row in listed}):
                assert {path.name for path in paths(folder)} <= {"notes.txt"}, (step, folder)
        in_a_process(clean)
        assert state() == expected, (step, state() ^ expected)


if __name__ == "__main__":
    main()
