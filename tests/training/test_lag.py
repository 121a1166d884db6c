import pytest

from meshrun.training.lag import lag_in


def timings(speeds, waits=(0, 0, 0), count=8):
    return [{"flops_alone": list(speeds), "data_wait_share": list(waits)}] * count


@pytest.mark.parametrize(
    ("seen", "host", "finding"),
    [
        (timings([100, 50, 100]), 1, "50% of their speed"),
        (timings([100, 100, 100], [0.1, 0.1, 0.5]), 2, "waits for its data for 50%"),
    ],
)
def test_a_slow_or_hungry_host_is_found(seen, host, finding):
    assert lag_in(seen).host == host
    assert finding in lag_in(seen).finding


@pytest.mark.parametrize(
    "seen",
    [
        timings([100, 80, 120]),
        timings([100, 100, 100], [0.5, 0.5, 0.5]),
        timings([100, 50, 100], count=5),
        timings([100, 100, 100]) + timings([100, 1, 100], count=1),
    ],
    ids=["near enough", "all wait", "too few timings", "one hiccup"],
)
def test_no_host_is_blamed_without_cause(seen):
    assert lag_in(seen) is None
