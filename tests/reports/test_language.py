from dataclasses import replace

import numpy as np
import pytest
from tokenizers import decoders

from meshrun.data.text.token_cache import tokens_of
from meshrun.files import write_json
from meshrun.formats.run_folder import RunFolder
from meshrun.formats.text_task import TextTask
from meshrun.planning.text_models import named_tokenizer
from meshrun.reports import language
from meshrun.reports.excerpts import visible
from tests import tiny_tokenizers
from tests.workspaces import read


def test_control_characters_become_escapes_and_every_script_stays():
    assert visible("a\x1b[2J\r\u202eb\x00") == r"a\x1b[2J\r\u202eb\x00"
    assert visible(text := "می\u200cخواهم\n\t日本\u00a0👩\u200d💻") == text  # noqa: RUF001


@pytest.fixture
def tokenizer(bare):
    library = tiny_tokenizers.like_bert(bare.root / "bert")
    library.decoder = decoders.WordPiece()
    library.save("bert/tokenizer.json")
    return named_tokenizer("bert", bare)


def test_a_continuation_keeps_its_space_and_stops_at_the_end_token(bare, tokenizer):
    data = tiny_tokenizers.with_labels(bare, [f"the cat {'a' * n}" for n in range(1, 60)])
    tokens = tokens_of(bare, data, tokenizer, "causal_lm", 8, False)
    folder, task = RunFolder(bare.root / "run"), TextTask.from_json({"objective": "causal_lm"})
    task = replace(task, context=8, end_id=tokenizer.end_id, tokenizer="bert")
    tokenizer.save(folder.tokenizer)
    write_json(folder.record, {"version": 1, "text": task.to_json()})
    the, cat, suffix = (tokenizer.tokens().index(each) for each in ("the", "cat", "##s"))
    np.savez(
        folder.predictions,
        loss=[6.0, 0.0, 4.0],
        targets=[3, 0, 1],
        prompts=[[the, -1], [the, cat]],
        continuations=[[cat, tokenizer.end_id, the], [suffix, the, cat]],
    )

    language.report_test(folder, tokens)

    assert read(folder.path / "generated.json")["generated"] == [
        {"prompt": "the", "continuation": " cat", "ended": True},
        {"prompt": "the cat", "continuation": "s the cat", "ended": False},
    ]
    rows = read(folder.path / "highest_losses.json")["rows"]
    assert [(row["index"], row["loss"]) for row in rows] == [(2, 4), (0, 2)]
