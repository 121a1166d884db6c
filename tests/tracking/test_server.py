import pytest

from meshrun.privacy import redact
from meshrun.services.servers import answers, free_port
from tests.workspaces import events, read, wait_for


def test_credentials_are_taken_out_of_urls():
    text = "no postgresql://me:p@ss@db:5432/mlflow?password=x, or http://127.0.0.1/a@b"
    assert redact(text) == "no postgresql://db:5432/mlflow or http://127.0.0.1/a@b"


@pytest.mark.heavy
def test_a_dead_server_loses_nothing_and_sync_delivers_each_metric_once(new_workspace, tmp_path):
    from mlflow import MlflowClient

    shell, port = new_workspace(), free_port()
    url = f"http://127.0.0.1:{port}"
    shell.env["MLFLOW_TRACKING_URI"] = url.replace("//", "//me:secret@")
    done = shell.run("meshrun", "train", "tiny")
    (folder,) = (shell.root / "runs").iterdir()
    assert "meshrun sync" in done.stderr
    assert read(folder / "result.json")["mlflow_run_id"] is None
    shell.run("meshrun", "sync", status=1)

    server = ["mlflow", "server", f"--port={port}", "--workers=1"]
    server += [
        f"--backend-store-uri=sqlite:///{tmp_path}/db",
        f"--artifacts-destination={tmp_path}",
    ]
    with shell.start(*server, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"):
        wait_for(lambda: answers(f"{url}/health"))
        (delivered,) = shell.json("sync")["delivered"]
        assert shell.json("sync")["delivered"] == []
        (folder / "mlflow.json").unlink()  # as if no acknowledgement had arrived
        assert shell.json("sync")["delivered"] == [delivered]

        client, run_id = MlflowClient(url), delivered["mlflow_run_id"]
        history = sorted(client.get_metric_history(run_id, "loss"), key=lambda point: point.step)
        assert [point.value for point in history] == [e["loss"] for e in events(folder, "step")]
        run = client.get_run(run_id)
        assert (run.info.status, len(run.outputs.model_outputs)) == ("FINISHED", 1)
    assert read(folder / "result.json")["mlflow_run_id"] == run_id
    assert not (shell.root / "mlflow.db").exists()
    written = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert not any(b"secret" in text for text in [*written, (done.stdout + done.stderr).encode()])
