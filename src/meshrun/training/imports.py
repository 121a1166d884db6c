"""Keep a worker from loading what it does not need."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Keras and the frameworks import these whenever they are installed. That costs seconds and
# hundreds of megabytes, and a second framework would take the accelerator from the first.
_FRAMEWORKS = {"jax", "tensorflow", "torch"}
_UNWANTED = {"torchax", "pandas", "sklearn", "matplotlib", "IPython", "triton"}


class _ImportBlocker(MetaPathFinder, Loader):
    """It raises on loading, not in `find_spec`, which PyTorch calls without catching errors."""

    def __init__(self, framework: str, runs_own_code: bool) -> None:
        self._refused = (_FRAMEWORKS - {framework}) | (set() if runs_own_code else _UNWANTED)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # Keras wants scipy.signal at import only for audio files; a layer may ask for it later.
        keras_is_loading = not hasattr(sys.modules.get("keras"), "__version__")
        refused = name in self._refused or (
            keras_is_loading and name in {"scipy.signal", *_UNWANTED}
        )
        return ModuleSpec(name, self) if refused else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        advice = ". A model for every engine is written with `import keras` and keras.ops"
        message = f"this worker does not load {name}{advice * (name in _FRAMEWORKS)}"
        raise ModuleNotFoundError(message, name=name)


def refuse_others(framework: str, runs_own_code: bool) -> None:
    sys.meta_path.insert(0, _ImportBlocker(framework, runs_own_code))
