"""Sorting padded rows, and cutting them to a few lengths."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshrun.formats.text_task import PADDING
from meshrun.sharding.plan import Layout
from meshrun.training.lengths import group_count, grouped


@given(st.lists(st.integers(0, 16), min_size=1, max_size=12), st.integers(1, 5))
def test_every_row_is_kept_whole_at_the_shortest_length_that_its_group_allows(lengths, size):
    tokens = np.where(np.arange(16) < np.array(lengths)[:, None], 3, PADDING)
    groups = grouped({"tokens": tokens, "number": np.arange(len(lengths))}, "tokens", [4, 16], size)
    assert sorted(n for group in groups for n in group["number"]) == list(range(len(lengths)))
    for group in groups:
        own = [lengths[number] for number in group["number"]]
        assert (group["tokens"] != PADDING).sum(axis=1).tolist() == own
        assert group["tokens"].shape[1] == (4 if max(own) <= 4 else 16)
    assert sum(group["tokens"].shape[1] == 16 for group in groups) == -(
        -sum(length > 4 for length in lengths) // size
    )


@pytest.mark.parametrize(
    ("accelerator", "devices", "batch", "accumulate", "count"),
    [("cpu", 1, 32, 1, 4), ("cpu", 2, 32, 1, 2), ("cpu", 1, 27, 1, 3), ("gpu", 1, 64, 2, 2)],
)
def test_groups_divide_the_batch_among_the_devices(accelerator, devices, batch, accumulate, count):
    layout = Layout(accelerator, {"data": devices}, ["data"], batch, accumulate=accumulate)
    assert group_count(layout) == count
