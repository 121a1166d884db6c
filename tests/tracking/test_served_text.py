"""What a logged model of text hands to the model itself."""

from unittest.mock import Mock

import numpy as np
import pytest

from meshrun.config.workspace import Workspace
from meshrun.data.text import encoding
from meshrun.models import sampling
from meshrun.planning.text_models import named_tokenizer
from meshrun.tracking.meshrun_text import TextModel
from tests.tiny_tokenizers import like_bert


@pytest.mark.parametrize(("is_pretrained", "row"), [(True, [2, 5, 4, 3]), (False, [5, 4, -1, -1])])
def test_only_a_pretrained_masked_model_gets_its_special_tokens(tmp_path, is_pretrained, row):
    like_bert(tmp_path / "bert")
    (tokenizer := named_tokenizer("bert", Workspace(tmp_path))).save(tmp_path / "saved")
    task = {"objective": "masked_lm", "context": 4, "vocabulary": 9, "mask_id": 4}
    task |= {"tokenizer": "bert", "tokenizer_sha256": tokenizer.sha256, "is_models_own": True}
    model = Mock(lengths=[4], is_pretrained=is_pretrained)
    model.predict_on_batch.return_value = np.tile(np.eye(9)[6], (1, 4, 1))
    card = {"classes": [], "text": task, "module": {}}
    served = TextModel(model, card, tmp_path / "saved", encoding, sampling)
    assert served.predict(["the [MASK]"]) == ["the cat"]
    assert model.predict_on_batch.call_args.args[0].tolist() == [row]
