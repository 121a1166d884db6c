"""`replay ENGINE DEVICES FILE...` takes one step of each file that `reference` wrote.

DEVICES is a number, or a mesh such as 2x2, whose second axis splits the weights that it divides.
For each file it writes FILE.ENGINE.npz, with the results under the names that PyTorch's have.
"""

import gc
import sys
import traceback
from pathlib import Path
from typing import Any

import numpy as np

from meshrun import engines
from meshrun.engines.interface import Array, Batch, Clock, Engine, Shards, State
from meshrun.engines.starting import Options
from meshrun.hardware.devices import cpu_cores
from meshrun.sharding.plan import Layout
from meshrun.training.imports import refuse_others


class Gradients:
    """A program whose step leaves the gradients in place of the weights."""

    def __init__(self, model: Any, replicas: int) -> None:
        self._model, self._replicas = model, replicas

    def loss(self, trainable: list[Array], others: list[Array], batch: Batch) -> Any:
        """The outputs of both modes leave as the step's figures, so one program is compiled."""
        from keras import ops

        given = (trainable, others), [batch["x"]], batch["keys"]
        inference, training = (self._model.apply(*given, mode) for mode in (False, True))
        rows = [ops.reshape(x.value, batch["factors"].shape) for x in (inference, training)]
        loss = ops.mean(ops.sum(rows[1] * batch["factors"], axis=1))
        both = ops.concatenate(rows, axis=1)
        figures = ops.transpose(batch["rows"]) @ ops.stop_gradient(both) * self._replicas
        return loss, (figures, list(training.non_trainable))

    def update(
        self, state: State, gradients: list[Array], figures: Array, clock: Clock, shards: Shards
    ) -> tuple[State, Array]:
        return state._replace(trainable=gradients), figures


def replay(engine: Engine, layout: Layout, path: Path) -> dict[str, Any]:
    from meshrun.models.torch.graph.stored import ModuleFile
    from meshrun.models.torch.model import Computing, Graph, GraphModel

    file = ModuleFile(path)
    graphs = [Graph.from_json(file.description["graphs"][x]) for x in ("training", "inference")]
    variables, computing = file.description["variables"], Computing(engine, rewrites=True)
    model = GraphModel(file, graphs[0], graphs[1], variables, computing)
    kinds = model.trainable, model.non_trainable, ()

    def placed(variable: Any) -> Array:
        ways = layout.mesh.get("model", 1)
        is_split = ways > 1 and len(variable.shape) > 1 and variable.shape[0] % ways == 0
        return engine.place(model.initial_value(variable), ["model"] if is_split else [])

    state = State._make(list(map(placed, kind)) for kind in kinds)
    fields = {name: file.tensors[f"given:{name}"] for name in ("x", "keys", "factors")}
    fields["rows"] = np.eye(len(fields["x"]), dtype="float32")
    batch = {name: engine.feed(field, layout.batch_spec) for name, field in fields.items()}
    # It is compiled on other values, which shows any that an engine keeps as constants.
    other = batch | {x: engine.feed(fields[x][::-1] // 2, layout.batch_spec) for x in ("x", "keys")}
    clock = Clock._make(engine.feed(np.zeros((), kind), []) for kind in ("int32", "float32"))
    step = engine.compile_step(Gradients(model, engine.replicas), state, other, clock)
    state, figures = step(state, batch, clock)
    inference, training = np.split(engine.fetch(figures), 2, axis=1)
    results = {"output:inference": inference, "output:training": training}
    for name, kind, arrays in zip(("gradient", "statistic"), kinds, state, strict=False):
        results |= {f"{name}:{v.path}": engine.fetch(x) for v, x in zip(kind, arrays, strict=True)}
    return results


def main(name: str, devices: str, *files: str) -> None:
    refuse_others(engines.ENGINES[name].keras_backend, runs_own_code=False)
    gc.set_threshold(200_000)  # tracing makes many objects that live long
    mesh = dict(zip(("data", "model"), map(int, devices.split("x")), strict=False))
    layout = Layout("cpu", mesh, ["data"], 4)
    options = Options(Path(files[0]).with_name("compiled"), True, cores=cpu_cores())
    engine = engines.start(name, layout, options._replace(pytorch_axes=True))
    for path in map(Path, files):
        try:
            results = replay(engine, layout, path)
        except Exception as error:
            traceback.print_exc()
            results = {"error": np.array("".join(traceback.format_exception_only(error)))}
        np.savez(path.with_suffix(f".{name}.npz"), allow_pickle=False, **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
