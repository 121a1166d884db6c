import shutil
import subprocess
from pathlib import Path

import pytest

from meshrun.config.workspace import Workspace
from meshrun.services.systemd import write_unit


@pytest.fixture(params=["user", "system"])
def unit(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", 'se"cr$et\\')
    monkeypatch.setenv("UNRELATED_TOKEN", "other")
    (root := tmp_path / "100% my $work").mkdir()
    return write_unit(Workspace(root), tmp_path / request.param, "origin/main")


def test_passwords_are_only_in_a_private_file(unit):
    text, settings = Path(unit["unit"]).read_text(), Path(unit["environment"])
    assert "cr$et" not in text
    assert ("User=" in text) == ("sudo" in unit["commands"][0])
    assert settings.stat().st_mode & 0o777 == 0o600
    # systemd reads double quotes as a shell does.
    script = '. "$0"; printf %s "$MLFLOW_TRACKING_PASSWORD$UNRELATED_TOKEN"'
    assert subprocess.check_output(["/bin/sh", "-c", script, settings], env={}) == b'se"cr$et\\'


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_finds_no_fault_in_the_unit(unit):
    done = subprocess.run(["systemd-analyze", "verify", unit["unit"]], capture_output=True)
    assert (done.returncode, b"meshrun" in done.stderr) == (0, False), done.stderr
