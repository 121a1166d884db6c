"""Drawing tokens, and turning them into text as they come."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from tokenizers import decoders

from meshrun.data.text.tokenizer import Tokenizer
from meshrun.models import sampling
from tests.tiny_tokenizers import like_llama

LOGITS = np.array([0.0, 2.0, 1.0, -1.0], np.float32)
BYTES = Tokenizer.bytes()


def drawn(temperature, seed=0, top_k=None):
    def logits(rows):
        return np.tile(LOGITS, (len(rows), 1))

    return np.ravel(list(sampling.continued(logits, [[0]] * 100, 4, 50, temperature, seed, top_k)))


@pytest.mark.parametrize("temperature", [0.5, 2])
def test_tokens_follow_the_softmax_at_that_temperature(temperature):
    shares = np.bincount(drawn(temperature)) / 5000
    assert shares == pytest.approx(softmax(LOGITS / temperature), abs=0.02)


def test_the_seed_decides_and_zero_is_greedy_and_top_k_leaves_out_the_rest():
    assert drawn(1).tolist() == drawn(1).tolist() != drawn(1, seed=-1).tolist()
    assert set(drawn(0)) == {1}
    assert set(drawn(5, top_k=2)) == {1, 2}


def test_the_model_gets_the_latest_tokens_and_the_end_token_stops_it():
    seen = []

    def counting(rows):
        seen.append(rows[0].tolist())
        return np.eye(9)[rows[0, sampling.last_places(rows)] + 1]

    steps = sampling.continued(counting, [[0, 1]], 3, 50, 0, 0, None)
    assert list(sampling.until_end(steps, 5)) == [2, 3, 4]
    assert seen == [[0, 1, -1], [0, 1, 2], [1, 2, 3], [2, 3, 4]]


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_no_piece_has_half_a_character(text):
    continuation = sampling.Continuation(BYTES.decode, BYTES.encode("é"))
    assert "".join(continuation.add([byte]) for byte in text.encode()) == text


@given(st.binary())
def test_bytes_that_are_no_text_give_what_decoding_them_at_once_does(content):
    continuation = sampling.Continuation(BYTES.decode, [97])
    assert continuation.add(content) + continuation.rest() == BYTES.decode(content)


def test_a_continuation_keeps_the_space_that_a_tokenizer_drops_at_the_start(tmp_path):
    library = like_llama(tmp_path)
    library.decoder = decoders.Metaspace()
    prompt, new = (library.encode(x, add_special_tokens=False).ids for x in ("a", "the  cat"))
    assert sampling.Continuation(library.decode, prompt).add(new) == " the  cat"
