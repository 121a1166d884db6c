"""A workspace with short texts of unequal length, for tests of training on text."""

import json

import numpy as np

PARAMS = """
datasets:
  notes: {source: text, path: notes.jsonl, label_column: kind}
experiments:
  gpt:
    dataset: notes
    objective: causal_lm
    packing: false
    model: {name: gpt, layers: 1, heads: 2, width: 16, dropout: 0.1}
    tokenizer: characters
    context: 32
    devices: 1
    batch_size: 16
    steps: 4
    optimizer: {name: sgd, learning_rate: 0.5, clip_norm: 1.0}
"""


def write(root):
    """Most texts are short, and a few fill the context. A kind has letters of its own."""
    random = np.random.default_rng(0)
    with (root / "notes.jsonl").open("w") as stream:
        for number in range(200):
            kind, letters = [("early", "abcd "), ("late", "wxyz ")][number % 2]
            length = random.integers(17, 31) if number % 5 == 0 else random.integers(2, 12)
            text = "".join(random.choice(list(letters), length)) + "."
            print(json.dumps({"text": text, "kind": kind}), file=stream)
    (root / "params.yaml").write_text(PARAMS)
    return root
