"""Log a run's model as an MLflow model, and read one back, without loading Keras here."""

import shutil
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec

from meshrun.data.images import decoding
from meshrun.data.text import encoding
from meshrun.errors import InputError
from meshrun.formats.run_folder import RunFolder, model_in
from meshrun.formats.text_task import CAUSAL_LM, TextTask
from meshrun.formats.zipped import is_whole
from meshrun.models import sampling
from meshrun.models.torch import graph
from meshrun.tracking import meshrun_text
from meshrun.tracking.translation import model_card

_LOADER = Path(__file__).with_name("meshrun_classifier.py")
_NAME = "model"

# MLflow would run the model on an example, which would load Keras here.
warnings.filterwarnings("ignore", message=".*An input example was not provided")


def log_model(
    client: MlflowClient, run_id: str, folder: RunFolder, weights_sha256: str, *, again: bool
) -> None:
    """Afterwards `runs:/RUN_ID/model` loads with `mlflow.pyfunc` and `mlflow.keras`.

    If the run has this model already, its files are uploaded only if asked for `again`.
    """
    run = client.get_run(run_id)
    # A run that `stop_at_step` ended, and that was resumed, has an older model. The newest counts.
    earlier = [output.model_id for output in run.outputs.model_outputs] if run.outputs else []
    for model in map(client.get_logged_model, earlier):
        if model.tags.get("weights_sha256", weights_sha256) == weights_sha256:
            if again and model.tags.get("weights_sha256"):
                _upload(client, run_id, model.model_id, folder)
            return
    # A try that failed has left a model that is not among the run's outputs. It is used again.
    experiment, own = run.info.experiment_id, folder.read_record().id
    tags = {"weights_sha256": weights_sha256, "meshrun_id": own}
    unfinished = [
        model.model_id
        for model in client.search_logged_models([experiment], f"tags.meshrun_id = '{own}'")
        if model.source_run_id == run_id and model.model_id not in earlier
    ]
    if unfinished:
        client.set_logged_model_tags(model_id := unfinished[0], tags)
    else:
        model_id = client.create_logged_model(experiment, _NAME, run_id, tags).model_id
    _upload(client, run_id, model_id, folder)
    client.finalize_logged_model(model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(model_id, len(earlier))])


def _upload(client: MlflowClient, run_id: str, model_id: str, folder: RunFolder) -> None:
    if not is_whole(folder.model):  # it must not replace a good copy
        raise InputError(f"{folder.model} is damaged or missing, so MLflow cannot be given it.")
    with tempfile.TemporaryDirectory(prefix="meshrun-") as scratch:
        path = Path(scratch, _NAME)
        _save(folder, Model(run_id=run_id, model_id=model_id), path)
        client.log_model_artifacts(model_id, str(path))


def _save(folder: RunFolder, model: Model, path: Path) -> None:
    record = folder.read_record()
    versions = record.packages
    if not record.module:
        model.add_flavor(
            "keras", data="data", keras_version=versions["keras"], save_exported_model=False
        )
    back_end = "torch" if record.module and record.module.only_in_pytorch else "jax"
    pinned = [f"{name}=={versions[name]}" for name in ("keras", back_end, "mlflow")]
    task = record.text
    readers = ["tokenizers"] * bool(task.tokenizer) if task else ["pillow", "pillow-heif"]
    # A process imports a name once, and may have an older model of images, whose loader lacks text.
    loader = path / "code" / ("meshrun_text.py" if task else _LOADER.name)
    mlflow.pyfunc.save_model(
        str(path),
        loader_module=loader.stem,
        data_path=str(folder.model),
        code_paths=[str(_LOADER)],
        mlflow_model=model,
        signature=_signature(task),
        pip_requirements=pinned + [f"{name}=={version(name)}" for name in readers],
        metadata=model_card(record),
    )
    loader.with_name(_LOADER.name).rename(loader)
    copied = {"text": meshrun_text, "encoding": encoding, "sampling": sampling}
    for name, module in (copied if task else {"decoding": decoding}).items():
        shutil.copyfile(str(module.__file__), path / "data" / f"{name}.py")
    if record.module:
        sources = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(graph.__file__).parent, path / "data" / "graph", ignore=sources)
    if folder.tokenizer.is_dir():
        shutil.copytree(folder.tokenizer, path / "data" / folder.tokenizer.name)
    if folder.code.is_dir():
        shutil.copytree(folder.code, path / "data" / "code", copy_function=shutil.copyfile)


def _signature(task: TextTask | None) -> ModelSignature:
    # Only a tensor of objects accepts both image files and arrays of pixels, or ragged rows of ids.
    anything = Schema([TensorSpec(np.dtype(object), (-1,))])
    inputs = Schema([ColSpec("string")]) if task and task.tokenizer else anything
    if not (task and task.is_language_model):
        options = [ParamSpec("probabilities", "boolean", False)]
        return ModelSignature(inputs, anything, ParamSchema(options))
    if task.objective != CAUSAL_LM:
        return ModelSignature(inputs, inputs)
    options = [
        ParamSpec("tokens", "long", sampling.TOKENS),
        ParamSpec("temperature", "double", sampling.TEMPERATURE),
        ParamSpec("seed", "long", sampling.SEED),
        ParamSpec("top_k", "long", 0),
    ]
    return ModelSignature(inputs, inputs, ParamSchema(options))


def read_model(path: Path, name: str) -> tuple[Path, Path, dict[str, Any]]:
    """A logged model's file, the folder of its own code, and its card."""
    file = model_in(path / "data")
    try:
        model = Model.load(path)
    except Exception:  # whatever YAML's parser raises, or MLflow for a document of another shape
        raise _damaged(name, "MLmodel") from None
    card = model.metadata or {}
    is_ours = any(file.with_name(each).exists() for each in ("decoding.py", "sampling.py"))
    if not (is_ours or "classes" in card):
        raise InputError("that is an MLflow model, but not one that meshrun trained.")
    if not ("classes" in card and model.signature):  # the signature follows the card in the file
        raise _damaged(name, "MLmodel")
    if not is_whole(file):
        raise _damaged(name, "data/model.npz" if "module" in card else "data/model.keras")
    if "text" not in card:
        # A logged model that takes only pixel arrays has its image shape only in its signature.
        card = {"image_shape": model.signature.inputs.inputs[0].shape[1:], **card}
    return file, path / "data" / "code", card


def _damaged(name: str, file: str) -> InputError:
    return InputError(
        f"{name}: its {file} is damaged or missing. Its run folder has the model too. To upload it "
        "again, delete that folder's mlflow.json, and run `meshrun sync RUN_DIR`."
    )
