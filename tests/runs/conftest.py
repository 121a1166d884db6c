import pytest

from tests.runs.recorded import Recorded


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """A workspace with runs, as the current folder."""
    made = Recorded(tmp_path / "work space")
    monkeypatch.chdir(made.root)
    return made
