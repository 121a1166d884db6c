"""Build a model from its shapes alone, and save a trained one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
from keras.src.backend.common import global_state
from numpy.typing import NDArray

from meshrun.errors import InputError
from meshrun.files import atomic
from meshrun.formats.run_folder import RunFolder
from meshrun.formats.text_task import TextTask
from meshrun.formats.zipped import checked_members
from meshrun.models import MODELS, code, own
from meshrun.models.keras import contract, files, lambdas
from meshrun.models.keras.scopes import OnDemand


@contextmanager
def unallocated(
    value_of: Callable[[keras.Variable], Any] = lambda variable: None,
) -> Iterator[keras.StatelessScope]:
    """Variables made here get a shape and an initializer, and never any memory."""
    try:
        with OnDemand(value_of, collect_losses=False) as scope:
            yield scope
    finally:
        # Keras would allocate them when the next stateless call ends.
        global_state.set_global_attribute("uninitialized_variables", [])


@contextmanager
def computing_in(precision: str) -> Iterator[None]:
    """For layers made here that name no type of their own. Their variables stay float32."""
    keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def build(
    model: Mapping[str, Any],
    shape: Sequence[int],
    num_classes: int,
    precision: str = "float32",
    text: TextTask | None = None,
) -> keras.Model:
    """The experiment's model, unallocated."""
    arguments = dict(model)
    name = arguments.pop("name")
    # Automatic layer names count up within a process, and paths must not depend on earlier builds.
    keras.utils.clear_session(free_memory=False)
    if code.is_own(name):
        with computing_in(precision):
            return _build_own(*own.builder(model, text), shape, num_classes, text)
    arguments.pop("lora", None)
    if text or arguments.get("freeze") is not True:  # `frozen.freeze` applies it
        arguments.pop("freeze", None)
    given = arguments | {"text": text} if text else arguments
    try:
        with unallocated(), computing_in(precision):
            return MODELS[name](tuple(shape), num_classes, **given)
    except ValueError as error:
        inputs = text.objective if text else f"images of shape {tuple(shape)}"
        raise InputError(
            f"model: {name} cannot be built for {inputs} with the arguments {arguments}: "
            f"{own.one_line(error)}"
        ) from None


def _build_own(
    builder: Callable[..., Any],
    arguments: Mapping[str, Any],
    shape: Sequence[int],
    classes: int,
    text: TextTask | None,
) -> keras.Model:
    with unallocated() as scope:
        built = builder(tuple(shape), classes, **arguments)
        model = contract.for_text(built, text) if text else contract.as_graph(built, shape)
    for variable in model.weights:
        # Weights that the builder loaded or set exist only in the stateless scope.
        if (given := scope.get_current_value(variable)) is not None:
            variable._initializer = keras.initializers.Constant(keras.ops.convert_to_numpy(given))
    return model


def load(path: Path) -> tuple[keras.Model, list[NDArray[Any]]]:
    """A saved model, unallocated, and the values of its weights. The matrices stay in the file.

    A plain load would first spend seconds compiling random values that it then overwrites.
    """
    checked_members(path)  # Keras ignores a wrong checksum, and loads the damaged weights
    failed_imports = own.import_all()
    try:
        with files.mapped(path) as stored, unallocated(lambda v: stored.get(id(v))) as scope:
            model = keras.saving.load_model(path, lambdas.custom_objects(), compile=False)
    except (OSError, TypeError, ValueError) as error:
        if failed_imports:
            raise failed_imports[0] from None
        raise InputError(f"cannot load {path}: {own.one_line(error):.400}") from None
    return model, [
        stored[id(v)] if id(v) in stored else keras.ops.convert_to_numpy(scope.get_current_value(v))
        for v in model.weights
    ]


def save(
    model: keras.Model, weights: Mapping[str, NDArray[Any]], path: Path, add_softmax: bool = True
) -> None:
    """Write `model`, with `weights`, as a file that plain Keras loads."""
    name = "probabilities"
    while any(layer.name == name for layer in model.layers):
        name += "_"
    with unallocated():  # or the torch back end makes every variable
        output = model.outputs[0]
        output = keras.layers.Softmax(name=name)(output) if add_softmax else output
        saved = keras.Model(model.inputs[0], output, name=model.name)
    references = lambdas.References(RunFolder(path.parent).code)
    with atomic(path) as draft, references.in_use():
        files.write(saved, weights, draft)
        references.add_loader()
