import logging

import pytest

import meshrun
from meshrun.retraining.webhook import Webhook
from tests.webhooks import listener


def test_a_mistake_in_the_experiment_is_reported_as_a_failure(bare):
    with listener() as (url, messages):
        bare.params.write_text(f"experiments: {{a: {{retrain: {{webhook: '{url}'}}, <!x>: 1}}}}")
        with pytest.raises(meshrun.InputError):
            meshrun.retrain("a")
    (message,) = messages
    assert (message["event"], message["experiment"]) == ("failed", "a")
    assert "<!x>" in message["reason"]
    assert "&lt;!x&gt;" in message["text"]


def test_a_webhook_that_refuses_is_a_warning_without_its_address(monkeypatch, caplog):
    with listener(404) as (url, messages), caplog.at_level(logging.INFO):
        monkeypatch.setenv("MESHRUN_WEBHOOK", url)
        Webhook("a").send("promoted", "")
    assert len(messages) == 1
    assert "status 404" in caplog.text
    assert "secret" not in caplog.text


def test_a_mistyped_address_is_not_repeated(bare):
    with pytest.raises(meshrun.InputError, match="https://") as caught:
        meshrun.load("tiny", {"retrain.webhook": "hooks.example/secret"})
    assert "secret" not in str(caught.value)
