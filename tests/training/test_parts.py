import numpy as np
import pytest

from meshrun.threads import prefetched
from meshrun.training.batches import Epoch
from meshrun.training.meter import DeviceRates, Meter
from meshrun.training.schedule import rate_factor


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"name": "constant"}, [1, 1, 1, 1]),
        ({"name": "exponential", "decay": 0.25, "staircase": False}, [1, 0.5, 0.25, 0.125]),
        ({"name": "exponential", "decay": 0.25, "staircase": True}, [1, 1, 0.25, 0.25]),
        ({"name": "one_cycle", "warmup": 0.25}, [1 / 2, 1, 2 / 3, 1 / 3]),
        ({"name": "cosine", "warmup": 0.25}, [1 / 2, 1, 0.75, 0.25]),
    ],
)
def test_schedules(schedule, expected):
    assert [rate_factor(schedule, done, 2, 4) for done in range(4)] == pytest.approx(expected)


def test_each_epoch_has_its_own_order_and_drops_the_partial_batch():
    split = {"images": (np.arange(103)), "labels": np.arange(103)}

    def seen(seed, number):
        epoch = Epoch(split, 10, seed, number)
        batches = [epoch.batch(step) for step in epoch.steps]
        assert all((batch["images"] == batch["labels"]).all() for batch in batches)
        return np.concatenate([batch["labels"] for batch in batches]).tolist()

    assert len(set(seen(0, 1))) == 100
    assert seen(0, 2) == seen(0, 2) not in (seen(0, 1), seen(1, 2))
    assert Epoch(split, 10, 0, 2).steps == range(11, 21)


def test_prefetching_keeps_the_order_and_raises_what_loading_raises():
    loaded = prefetched(lambda number: 6 // number, [1, 2, 3, 0])
    assert [next(loaded) for _ in range(3)] == [6, 3, 2]
    with pytest.raises(ZeroDivisionError):
        next(loaded)


def test_throughput_leaves_out_the_first_step_and_the_pauses():
    meter = Meter(batch_size=100)
    for start, ends in [(0, [5, 6]), (50, [51, 52])]:
        meter.resume(start)
        for end in ends:
            meter.step_ended(end)
    assert (meter.steady_rate, meter.seconds) == (100, 8)


def test_a_repeated_split_gives_each_copy_of_an_example_its_own_randomness():
    batch = Epoch({"images": (np.arange(4)), "labels": np.arange(4)}, 12, 0, 1, repeat=3).batch(1)
    assert np.bincount(batch["labels"]).tolist() == [3] * 4
    assert len(set(batch["keys"])) == 12


def test_rate_is_smoothed_and_global_rate_counts_from_the_start():
    rates = DeviceRates(examples_a_step=128, began=0)
    assert rates.lap(1, steps_done=20, now=160) == {"rate": 128, "global_rate": 16}
    second = rates.lap(10, steps_done=40, now=162)
    assert second == pytest.approx({"rate": 0.6 * 1280 + 0.4 * 128, "global_rate": 5120 / 162})


def test_a_host_reads_only_its_rows_of_a_batch():
    class Images:
        shape, read = (12, 2), 0

        def __len__(self):
            return 12

        def __getitem__(self, rows):
            self.read += len(rows)
            return np.stack([rows, -rows], 1)

    epoch = Epoch({"images": (images := Images()), "labels": np.arange(12)}, 6, seed=0, number=1)
    ours = epoch.batch(2, lazy=True)["images"][(slice(4, 6),)]
    assert images.read == 2
    np.testing.assert_array_equal(ours, epoch.batch(2)["images"][4:6])
