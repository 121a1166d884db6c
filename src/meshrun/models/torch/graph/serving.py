"""A saved module for MLflow's server, with the two methods of a Keras model that it uses."""

from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from .interpreter import INPUT, NATIVE, Node, run
from .layouts import Tensor, plain
from .stored import ModuleFile

_BATCH, _PADDING = 16, -1


class Predictor:
    def __init__(self, path: str) -> None:
        file = ModuleFile(path)
        if (lacking := file.description["only_in_pytorch"]) and not NATIVE:
            raise ValueError(f"{lacking}, which only PyTorch has. Set KERAS_BACKEND=torch.")
        self._gives_logits = file.is_language_model
        self.is_pretrained = bool(file.description["pretrained_sha256"])
        self.lengths = list(pairs := file.graphs_by_length())  # of rows of ids; none for images
        self._graphs = {
            length: (
                [Node(**node) for node in pair["inference"]["nodes"]],
                pair["inference"]["output"],
            )
            for length, pair in (pairs or {0: file.description["graphs"]}).items()
        }
        used = {n.args[0] for nodes, _ in self._graphs.values() for n in nodes if n.op == "state"}
        self._tensors = {name: ops.convert_to_tensor(file.tensors[name]) for name in sorted(used)}
        self._forward = self._outputs
        if keras.backend.backend() == "jax":
            import jax

            self._forward = jax.jit(self._outputs)

    def _outputs(self, tensors: dict[str, Tensor], inputs: Tensor) -> Tensor:
        nodes, output = self._graphs[inputs.shape[1] if self.lengths else 0]
        logits = plain(run(nodes, {INPUT: inputs}, tensors.__getitem__)[output])
        return logits if self._gives_logits else ops.softmax(logits)

    def _fitted(self, rows: NDArray[Any]) -> NDArray[Any]:
        """At the shortest length that holds every text, or for a language model, every place."""
        used = np.flatnonzero((rows != _PADDING).any(0) | self._gives_logits)
        width = used.max(initial=0) + 1
        if width > self.lengths[-1]:
            raise ValueError(f"the model takes at most {self.lengths[-1]} tokens, and got {width}.")
        fitted = np.full((len(rows), min(n for n in self.lengths if n >= width)), _PADDING)
        fitted[:, :width] = rows[:, :width]
        return fitted

    def predict_on_batch(self, inputs: NDArray[Any]) -> NDArray[Any]:
        """From float32 pixels, 0 to 255 and channels last, or from rows of ids that are padded with
        -1, to probabilities. A language model gives the logits of each place."""
        if self.lengths:
            given = ops.convert_to_tensor(self._fitted(inputs).astype("int32"))
        else:
            given = ops.convert_to_tensor(inputs, "float32")
        outputs = np.asarray(ops.convert_to_numpy(self._forward(self._tensors, given)))
        return outputs[:, : inputs.shape[1]] if self._gives_logits else outputs

    def predict(self, inputs: NDArray[Any], verbose: int = 0) -> NDArray[Any]:
        starts = range(0, len(inputs), _BATCH)
        return np.concatenate([self.predict_on_batch(inputs[at : at + _BATCH]) for at in starts])
