import numpy as np

from meshrun import randomness


def test_the_hash_is_splitmix64():
    """The reference generator's first outputs from a state of 0. Stored runs depend on them."""
    assert randomness.bits(0, [0, 1, 2]).tolist() == [
        0xE220A8397B1DCDAF,
        0x6E789E6AA1B965F4,
        0x06C45D188009454F,
    ]


def test_a_value_depends_on_its_position_and_not_on_its_company():
    key = randomness.key(0, "test")
    assert randomness.uniform(key, [7]) == randomness.uniform(key, np.arange(100))[7]


def test_keys_do_not_run_together():
    assert randomness.key(1, 23) != randomness.key(12, 3)
