import numpy as np

from meshrun.models import transfer

TRUNK = {"stem.weight": (3, 4), "stem.bias": (3,), "hidden.weight": (8, 3), "token": (1, 1, 8)}
HEADS = {"head.weight": (3, 8), "head.bias": (3,), "second.weight": (3, 8), "second.bias": (3,)}


def test_the_head_is_the_last_layer_of_that_width_and_its_twin_but_no_earlier_one():
    adapters = {"stem.weight.lora_A": (2, 4), "stem.weight.lora_B": (3, 2)}
    assert transfer.head_of(TRUNK | HEADS | adapters, 3, 0) == set(HEADS)
    assert transfer.head_of({"token_types.weight": (3, 8)} | TRUNK | HEADS, 3, 0) == set(HEADS)
    keras = {"logits/kernel": (8, 3), "logits/bias": (3,), "last_norm/gamma": (3,)}
    assert transfer.head_of({"conv/kernel": (3, 3, 1, 3)} | keras, 3, -1) == set(keras)


def test_a_layer_is_taken_whole_or_not_at_all():
    theirs = TRUNK | {"stem.weight": (3, 5), "extra.weight": (2, 2)}
    assert transfer.taken(TRUNK | HEADS, theirs) == ["hidden.weight", "token"]


def test_a_bias_of_the_same_name_is_nothing_in_common():
    assert transfer.taken(HEADS, {"head.bias": (3,), "other.weight": (3, 8)}) == []


def test_embeddings_follow_their_tokens_and_a_new_token_gets_the_mean():
    tokens = transfer.Vocabularies(ours=["a", "b", "c"], theirs=["c", "a"])
    table = np.array([[1.0, 2, 3, 4], [5, 6, 7, 8]])
    expected = [[5, 6, 7, 8], [3, 4, 5, 6], [1, 2, 3, 4]]
    assert tokens.carried("embedding/embeddings", (3, 4), table).tolist() == expected
    assert tokens.carried("logits/kernel", (4, 3), table.T).T.tolist() == expected
    assert tokens.carried("dense/kernel", (2, 4), table) is table


def test_a_layer_as_wide_as_two_vocabularies_is_not_reordered():
    tokens = transfer.Vocabularies(ours=["a", "b"], theirs=["b", "a"])
    assert tokens.axis("block_0_mlp_in/kernel", (2, 8), (2, 8)) is None
    assert tokens.axis("embedding/embeddings", (2, 8), (2, 8)) == 0
