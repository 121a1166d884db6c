"""`sharded_cnn` at batch 192: meshrun, with tracking on, against Keras `fit` on JAX.

The two alternate, each in a new process, and neither's compiling is counted. Speed does not
depend on which digits are trained on, so this uses mnist-5k and needs no download.
"""

import os
import statistics
import sys
from pathlib import Path

from benchmarks import harness

ROUNDS, BATCH, STEPS = 5, 192, 54
PLAIN = ["dataset=mnist-5k", "devices=auto", "mesh={data: -1}", "batch_axes=[data]", "sharding=[]"]


def main() -> None:
    ours, theirs = [], []
    with harness.workspace("mnist-5k") as (root, data):
        script = Path(__file__).with_name("keras_fit.py")
        fit = [sys.executable, str(script), str(data.folder), str(BATCH), str(STEPS)]
        for _ in range(ROUNDS):
            run = harness.train(root, "mnist-sharded", *PLAIN, f"stop_at_step={STEPS}")
            baseline = harness.json_of(fit, root, os.environ | {"KERAS_BACKEND": "jax"})
            ours.append(run["images_per_second"])
            theirs.append(baseline["images_per_second"])
            print(f"  meshrun {ours[-1]:,.0f}, Keras fit {theirs[-1]:,.0f} images/s", flush=True)
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    print(f"meshrun    {harness.spread(ours)} images/s: median (range) of {ROUNDS}")
    print(f"Keras fit  {harness.spread(theirs)} images/s")
    print(f"ratio      {harness.spread(ratios, '.2f')}; the target is 2")
    sys.exit(statistics.median(ratios) < 2)


if __name__ == "__main__":
    main()
