"""Start the baselines and let them take turns. It imports only what a worker has."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import meshrun

_PATH = os.pathsep.join(
    str(Path(file).resolve().parents[1]) for file in (__file__, meshrun.__file__)
)
_QUIET = {"NO_GCE_CHECK": "true", "TPU_SKIP_MDS_QUERY": "1", "KERAS_TORCH_DEVICE": "cpu"}
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


class Baseline(NamedTuple):
    framework: str
    loop: str
    arguments: Sequence[str] = ()


BASELINES = {
    "Keras fit, JAX": Baseline("jax", "keras_fit"),
    "Keras fit, TensorFlow": Baseline("tensorflow", "keras_fit"),
    "JAX loop": Baseline("jax", "jax_loop"),
    **{
        f"PyTorch, {mode}": Baseline("torch", "torch_loop", [mode])
        for mode in ("eager", "channels_last", "compile")
    },
}


def environment(framework: str, more: Mapping[str, str]) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [_PATH, os.getenv("PYTHONPATH")]))
    return {**os.environ, **_QUIET, "PYTHONPATH": path, "KERAS_BACKEND": framework, **more}


class Script:
    def __init__(self, process: subprocess.Popen[str], log: Any) -> None:
        self.pid, self._process, self._log = process.pid, process, log

    def ask(self, **request: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            self._log.seek(0)
            sys.exit(self._log.read()[-4000:] or f"{self._process.args!r} was killed.")
        return json.loads(answer)

    def turn(self, seconds: float) -> float:
        return float(self.ask(turn=seconds))


def started(
    baseline: Baseline, workload: str, precision: str, env: Mapping[str, str]
) -> AbstractContextManager[Script]:
    arguments = [baseline.loop, workload, precision, *baseline.arguments]
    return serving("benchmarks.contender", arguments, baseline.framework, env)


@contextmanager
def serving(
    module: str, arguments: Sequence[str], framework: str, env: Mapping[str, str]
) -> Iterator[Script]:
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=environment(framework, env),
        ) as process,
    ):
        try:
            yield Script(process, log)
        finally:
            process.kill()


def alternate(turns: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each one's figure in each round. Every other round is backwards, which cancels a drift."""
    figures: dict[str, list[float]] = {name: [] for name in turns}
    for number in range(rounds):
        for name in list(turns)[:: -1 if number % 2 else 1]:
            figures[name].append(turns[name]())
    return figures


def installed(*frameworks: str) -> list[str]:
    return [name for name in frameworks if importlib.util.find_spec(name)]


def matmul_peak(side: int, precision: str, env: Mapping[str, str]) -> float:
    """FLOP/s, in whichever framework has the faster product."""
    peaks = []
    for framework in installed("jax", "torch"):
        with started(Baseline(framework, "matmul"), "mnist", precision, env) as script:
            peaks.append(script.ask(matmul=side))
    return float(max(peaks))


def flops_of(workload: str) -> float:
    framework = installed("jax", "torch")[0]
    with started(Baseline(framework, "matmul"), workload, "float32", ON_CPU) as script:
        return float(script.ask(flops=None))
