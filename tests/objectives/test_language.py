"""A language model's targets and scores."""

import math

import numpy as np
import pytest

from meshrun.formats.text_task import PADDING, TextTask
from meshrun.objectives.language import Targets, token_scores
from meshrun.training.batches import KEYS, Epoch

END, MASK = 50, 51
ROWS = np.random.default_rng(0).integers(END + 1, size=(400, 129), dtype="int32")
ROWS[::2, 40:] = PADDING


def targets(objective, rate=None):
    ids = {"vocabulary": 52, "end_id": END, "mask_id": MASK}
    return Targets(TextTask.from_json({"objective": objective, **ids}), rate)


def test_each_place_predicts_the_next_token():
    batch = targets("causal_lm")(np.array([[7, 8, END, PADDING]]), np.zeros(1))
    assert batch["tokens"].tolist() == [[7, 8, END]]
    assert batch["targets"].tolist() == [[8, END, PADDING]]


@pytest.mark.parametrize("rate", [None, 0.4])
def test_masks_have_berts_shares_and_spare_padding_and_ends(rate):
    batch, tokens = targets("masked_lm", rate)(ROWS, np.arange(-200, 200)), ROWS[:, :-1]
    chosen, is_text = batch["targets"] != PADDING, (tokens != PADDING) & (tokens != END)
    assert not chosen[~is_text].any()
    assert chosen[is_text].mean() == pytest.approx(rate or 0.15, abs=0.01)
    assert (batch["targets"] == tokens)[chosen].all() and (batch["tokens"] == tokens)[~chosen].all()
    assert (batch["tokens"] == MASK)[chosen].mean() == pytest.approx(0.8, abs=0.02)
    assert (batch["tokens"] == tokens)[chosen].mean() == pytest.approx(0.1, abs=0.02)


def test_masks_come_from_the_seed_the_step_and_the_example():
    def chosen(seed, epoch, size=400, width=129):
        """By example, after one epoch of one step."""
        order = Epoch({"number": np.arange(400)}, 400, seed, epoch)
        parts = [
            order.batch(epoch, microbatch=at, microbatches=400 // size) for at in range(400 // size)
        ]
        found = np.zeros((400, width - 1), bool)
        for part in parts:
            masked = targets("masked_lm")(ROWS[part["number"], :width], part[KEYS])
            found[part["number"]] = masked["targets"] != PADDING
        return found

    assert np.array_equal(chosen(0, 1), chosen(0, 1, size=50))
    assert np.array_equal(chosen(0, 1)[:, :64], chosen(0, 1, width=65))
    for other in (chosen(1, 1), chosen(0, 2)):
        assert (other & chosen(0, 1)).sum() < 0.2 * other.sum()


def test_held_out_masks_do_not_depend_on_how_the_rows_are_read():
    field = targets("masked_lm").held_out(ROWS)["targets"]
    assert np.array_equal(field[0:999], np.concatenate([field[0:7], field[7:400]]))
    assert (field[0:400] != PADDING).any()


def test_scores_weigh_each_row_by_its_targets():
    rows = {"loss": np.array([2.0, 18]), "right": np.array([1, 2]), "targets": np.array([1, 9])}
    assert token_scores(rows, tokens_a_byte=0.25) == pytest.approx(
        {
            "loss": 2,
            "perplexity": math.e**2,
            "bits_per_byte": 0.5 / math.log(2),
            "accuracy": 0.3,
            "tokens": 10,
        }
    )
