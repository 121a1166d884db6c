"""transformers' families of text, and modules that draw numbers on texts."""

import numpy as np
import torch
from torch import nn

from benchmarks.models import reference, text_families
from meshrun.formats.text_task import PADDING
from meshrun.models.torch import exporting
from meshrun.models.torch.graph import stored

TEXTS = (16, 9, 3, 1)


def write(folder, name, packing=False):
    if name == "dropping":
        return _with_dropout(folder)
    wrapper, task = text_families.built(name, packing=packing)
    reference.without_blind_spots(wrapper, [task.context])
    return reference.write_text(wrapper, task, folder / f"{name}{'-packed' * packing}.npz")


class Dropping(nn.Module):
    """BERT, and PyTorch's own attention, which merges the heads with the batch."""

    def __init__(self, bert):
        super().__init__()
        self.bert, self.attention = bert, nn.MultiheadAttention(32, 4, 0.3)

    def forward(self, ids, attention_mask):
        x = self.bert(ids, attention_mask).last_hidden_state.transpose(0, 1)
        x = self.attention(x, x, x, key_padding_mask=attention_mask == 0)[0]
        return nn.functional.dropout(x.flatten(0, 1), 0.3, self.training).view(x.shape)[0]


def _with_dropout(folder):
    """The same texts and keys, padded to each length."""
    wrapper, task = text_families.built("bert-classification")
    wrapper.module = Dropping(wrapper.module.bert)
    graphs, constants = exporting.traced(wrapper, [task.context], set(), task.lengths)
    description, tensors = exporting.described(wrapper.module, graphs["graphs"])
    description = exporting.with_text(description, task, graphs["shorter"])
    ids = torch.randint(task.vocabulary, (len(TEXTS), task.context)).numpy()
    rows = np.where(np.arange(task.context) < np.array(TEXTS)[:, None], ids, PADDING)
    for length in task.lengths:
        given = {
            "given:x": rows[:, :length].astype("int32"),
            "given:keys": np.arange(len(TEXTS), dtype="int32"),
            "given:factors": np.linspace(-1, 1, len(TEXTS) * 32, dtype="float32").reshape(-1, 32),
        }
        stored.write(folder / f"{length}.npz", description, tensors | constants | given)
