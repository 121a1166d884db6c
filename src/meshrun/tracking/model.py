"""Log model.keras as an MLflow model, without loading Keras in this process."""

import tempfile
import warnings
from pathlib import Path

import mlflow.pyfunc
import numpy as np
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput
from mlflow.models import Model, ModelSignature
from mlflow.types import Schema, TensorSpec

from meshrun.training.run_folder import RunFolder

_LOADER = Path(__file__).with_name("meshrun_model_loader.py")
_NAME = "model"

# MLflow would run the model on an example, which would load Keras here.
warnings.filterwarnings("ignore", message=".*An input example was not provided")


def log_model(client: MlflowClient, run_id: str, folder: RunFolder) -> None:
    """Afterwards `runs:/RUN_ID/model` loads with `mlflow.pyfunc` and `mlflow.keras`."""
    run = client.get_run(run_id)
    if run.outputs and run.outputs.model_outputs:
        return
    model_id = client.create_logged_model(run.info.experiment_id, _NAME, run_id).model_id
    with tempfile.TemporaryDirectory(prefix="meshrun-") as scratch:
        path = Path(scratch, _NAME)
        _save(folder, Model(run_id=run_id, model_id=model_id), path)
        client.log_model_artifacts(model_id, str(path))
    client.finalize_logged_model(model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(model_id, 0)])


def _save(folder: RunFolder, model: Model, path: Path) -> None:
    record = folder.read_record()
    data, versions = record["data"], record["packages"]
    model.add_flavor(
        "keras", data="data", keras_version=versions["keras"], save_exported_model=False
    )
    float32 = np.dtype("float32")
    mlflow.pyfunc.save_model(
        str(path),
        loader_module=_LOADER.stem,
        data_path=str(folder.model),
        code_paths=[str(_LOADER)],
        mlflow_model=model,
        signature=ModelSignature(
            Schema([TensorSpec(float32, (-1, *data["image_shape"]))]),
            Schema([TensorSpec(float32, (-1, len(data["classes"])))]),
        ),
        pip_requirements=[f"{name}=={versions[name]}" for name in ("keras", "jax", "mlflow")],
        metadata={"classes": data["classes"]},
    )
