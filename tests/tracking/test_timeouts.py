import os
import threading
import time
from types import SimpleNamespace

from meshrun.tracking import timeouts, uploader


def test_overlapping_transfers_each_keep_their_time(monkeypatch):
    monkeypatch.setenv(name := "MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
    small, large = timeouts.transferring(0), timeouts.transferring(10**8)
    small.__enter__()
    with large:
        small.__exit__(None, None, None)
        assert os.environ[name] == "1120"
    assert os.environ[name] == "15"


def test_the_end_of_a_run_waits_for_an_upload_that_is_under_way(monkeypatch):
    monkeypatch.setattr(uploader, "_STALL_SECONDS", 0.01)

    def push():
        time.sleep(0.1)
        delivery.complete = True

    store = SimpleNamespace(name="")
    delivery = SimpleNamespace(
        push=push, uploading=True, progress=0, complete=False, url=None, store=store
    )
    delivery.due = threading.Event()
    uploader.Uploader(delivery, None).close()
    assert delivery.complete
