"""A Keras model as a `Model`: pure functions of its weights, which any engine can compile.

It replaces methods on the layers of a private instance, so it reaches nested and subclassed
models too, and the variables keep their paths.
"""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops
from keras.src.backend.common.stateless_scope import get_stateless_scope
from numpy.typing import NDArray

from meshrun import randomness
from meshrun.formats.text_task import TextTask
from meshrun.lazy import Part
from meshrun.models.interface import Compiler, Output, Tensor, Variable, Weights
from meshrun.models.keras import building, pointwise, running_statistics
from meshrun.models.keras.augmentation import augment
from meshrun.models.keras.blocks import Blocks
from meshrun.models.keras.flops import FlopCount
from meshrun.models.keras.head import Head, head_of
from meshrun.models.keras.initial import initial_value
from meshrun.models.keras.moments import global_moments
from meshrun.models.keras.random_layers import Draws
from meshrun.models.keras.softmax import Softmaxes
from meshrun.models.keras.trial import takes_ids
from meshrun.models.logits import Logits
from meshrun.models.running_statistics import is_unsettled


class _Call(threading.local):
    """One call's state. It is per thread, since TensorFlow interleaves a thread per replica."""

    training = False
    uses: Counter[str]  # so far, by each layer's path
    flops: FlopCount
    outputs: list[tuple[str, Tensor]] | None = None
    blocks: Blocks | None = None
    head: Head | None = None  # it passes its input on, and is computed later

    @contextmanager
    def setting(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)


class KerasModel:
    def __init__(
        self,
        model: keras.Model,
        engine: Compiler | None = None,
        augmentation: Mapping[str, Any] | None = None,
        *,
        rewrites: bool = True,
        seed: int = 0,
        pretrained: Mapping[str, NDArray[Any]] = {},
        rebuild: Callable[[], keras.Model] | None = None,
        from_data: Collection[str] = (),
        ends_in_softmax: bool = False,
        text: TextTask | None = None,
        remat: bool = False,
        defers_logits: bool = False,
    ) -> None:
        """`rebuild` gives the model as it is saved: with its trunk, and in float32.

        `from_data` has the paths of the layers whose running statistics start from the data. If it
        `ends_in_softmax`, `apply` gives what goes into that. If it `defers_logits`, it gives
        `Logits` where it can.
        """
        self._seed, self._pretrained, self._rebuild = seed, pretrained, rebuild
        self._model, self._augmentation = model, augmentation
        self._ends_in_softmax, self._takes_ids = ends_in_softmax, takes_ids(model)
        self.lengths: Sequence[int] = text.lengths if text and not model.inputs[0].shape[1] else []
        self._fused = engine.fused if engine else lambda function: function
        mean_over_replicas = engine.mean_over_replicas if engine else None
        self.trainable: Sequence[Variable] = model.trainable_weights
        self.non_trainable: Sequence[Variable] = model.non_trainable_weights
        self._call, self._engine, self._remat = _Call(), engine, remat
        self._head = head_of(model) if engine and defers_logits else None
        self.flops, self._uses, self._from_data = 0, Counter[str](), from_data
        for layer in model._flatten_layers(include_self=False):
            if pointwise.is_narrow_and_strided(layer):
                layer.convolution_op = partial(pointwise.sliced_convolution, layer)
            methods = engine.rewrites(layer) if engine and rewrites else {}
            if isinstance(layer, layers.BatchNormalization):
                layer.synchronized = False  # every engine synchronises; only one supports the flag
                methods["_moments"] = partial(global_moments, layer, mean_over_replicas)
            for name, method in methods.items():
                setattr(layer, name, method)
            if layer.path in from_data:
                layer.call = partial(running_statistics.call_starting_from_data, layer, layer.call)
            layer.call = partial(self._recorded, layer, layer.call)

    def initial_value(self, variable: Variable, part: Part = ()) -> NDArray[Any]:
        if variable.path in self._pretrained:
            return np.asarray(self._pretrained[variable.path][part])
        return initial_value(variable, self._seed, part)

    def apply(
        self, weights: Weights, inputs: Sequence[Tensor], keys: Tensor, training: bool
    ) -> Output:
        variables = [*self.trainable, *self.non_trainable]
        mapping = list(zip(variables, [*weights[0], *weights[1]], strict=True))
        scope = keras.StatelessScope(mapping, collect_losses=True, initialize_variables=False)
        x = inputs[0] if self._takes_ids else ops.cast(inputs[0], "float32")
        if not training:
            with scope:
                return Output(self._forward(x, None, training), weights[1])
        self._call.training, self._call.flops, self._call.uses = True, FlopCount(), Counter()
        if self._augmentation:
            change = partial(augment, salt=randomness.key("augment"), **self._augmentation)
            x = self._fused(change)(x, keys)
        with scope:
            output = self._forward(x, keys, training)
            # Not `model.losses`, whose list one replica clears while another still needs it.
            penalties = [*scope.losses, *self._model._get_regularization_losses()]
        self._call.training, self.flops, self._uses = False, self._call.flops.total, self._call.uses
        return Output(
            output,
            [scope.get_current_value(variable) for variable in self.non_trainable],
            sum(ops.cast(each, "float32") for each in penalties),
        )

    def _forward(self, x: Tensor, keys: Tensor, training: bool) -> Tensor:
        draws, softmaxes = Draws(keys, self._fused, self._takes_ids), Softmaxes()
        engine, call = self._engine, self._call
        whole = call.outputs is not None  # each layer's output is wanted
        head, blocks, recompute = None if whole else self._head, None, self._remat and training

        def entered(is_first: bool) -> AbstractContextManager[None]:
            return call.setting(training=training and is_first, head=head, blocks=None)

        if engine and not whole and (recompute or engine.gathers_by_block):
            blocks = Blocks(engine, self._model, draws, softmaxes, entered, recompute=recompute)
        with draws.in_use(), softmaxes.watched(), call.setting(head=head, blocks=blocks):  # noqa: SIM117
            with blocks.in_use() if blocks else nullcontext():
                output = self._model(x, training=training)
        if engine and head:
            return self._logits(engine, head, output)
        return ops.cast(softmaxes.logits_of(output) if self._ends_in_softmax else output, "float32")

    def _logits(self, engine: Compiler, head: Head, features: Tensor) -> Logits:
        def of(weights: list[Tensor], x: Tensor) -> Tensor:
            mapping = list(zip(head.layer.weights, weights, strict=True))
            with keras.StatelessScope(mapping, initialize_variables=False):
                return ops.cast(head.layer(x, **head.named), "float32")

        vocabulary = self._model.outputs[0].shape[-1]
        if self._call.training:
            logits = keras.KerasTensor((*features.shape[:2], vocabulary))
            self._call.flops.add(head.layer, ((features,), head.named), logits)
        weights = list(map(get_stateless_scope().get_current_value, head.layer.weights))
        return Logits(engine, of, weights, features, vocabulary)

    def layer_outputs(
        self, weights: Weights, inputs: Sequence[Tensor], keys: Tensor, training: bool
    ) -> list[tuple[str, Tensor]]:
        outputs = self._call.outputs = []
        self.apply(weights, inputs, keys, training)
        self._call.outputs = None
        return outputs

    def unsettled(self, weights: Mapping[str, NDArray[Any]], calls: int) -> list[str]:
        found = []
        for layer in filter(
            running_statistics.has_running_statistics, self._model._flatten_layers()
        ):
            if layer.path not in self._from_data and (updates := calls * self._uses[layer.path]):
                pair = layer.moving_mean, layer.moving_variance
                start, now = list(map(self.initial_value, pair)), [weights[v.path] for v in pair]
                if is_unsettled(start, now, layer.momentum**updates, layer.epsilon):
                    found.append(layer.path)
        return found

    def save(self, weights: Mapping[str, NDArray[Any]], path: Path) -> None:
        model = self._rebuild() if self._rebuild else self._model
        classifies = len(model.outputs[0].shape) == 2
        building.save(model, weights, path, add_softmax=classifies and not self._ends_in_softmax)

    def _recorded(
        self, layer: keras.Layer, call: Callable[..., Any], *args: Any, **named: Any
    ) -> Any:
        if self._call.head and self._call.head.is_called(layer, named):
            return args[0]
        if blocks := self._call.blocks:
            return blocks.layer(layer, partial(self._counted, layer, call), args, named)
        return self._counted(layer, call, *args, **named)

    def _counted(
        self, layer: keras.Layer, call: Callable[..., Any], *args: Any, **named: Any
    ) -> Any:
        output = call(*args, **named)
        if self._call.training and not layer._layers:
            self._call.uses[layer.path] += 1
            self._call.flops.add(layer, (args, named), output)
        if self._call.outputs is not None:
            self._call.outputs += [
                (layer.path or layer.name, x) for x in keras.tree.flatten(output)
            ]
        return output
