from meshrun.models import transfer

TRUNK = {"stem.weight": (3, 4), "stem.bias": (3,), "hidden.weight": (8, 3), "token": (1, 1, 8)}
HEADS = {"head.weight": (3, 8), "head.bias": (3,), "second.weight": (3, 8), "second.bias": (3,)}


def test_the_head_is_the_last_layer_of_that_width_and_its_twin_but_no_earlier_one():
    adapters = {"stem.weight.lora_A": (2, 4), "stem.weight.lora_B": (3, 2)}
    assert transfer.head_of(TRUNK | HEADS | adapters, 3, 0) == set(HEADS)
    keras = {"logits/kernel": (8, 3), "logits/bias": (3,), "last_norm/gamma": (3,)}
    assert transfer.head_of({"conv/kernel": (3, 3, 1, 3)} | keras, 3, -1) == set(keras)


def test_a_layer_is_taken_whole_or_not_at_all():
    theirs = TRUNK | {"stem.weight": (3, 5), "extra.weight": (2, 2)}
    assert transfer.taken(TRUNK | HEADS, theirs) == ["hidden.weight", "token"]


def test_a_bias_of_the_same_name_is_nothing_in_common():
    assert transfer.taken(HEADS, {"head.bias": (3,), "other.weight": (3, 8)}) == []
