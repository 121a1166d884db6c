"""A sweep's space, draws, pruning and lines, without training."""

import math

import pytest

import meshrun
from meshrun.config import yaml_text
from meshrun.config.grid import as_axes
from meshrun.reports.sweep_page import write_sweep_page
from meshrun.studies.sweeping import space
from meshrun.studies.sweeping.lines import lines_for
from meshrun.studies.sweeping.pruning import needed_scores
from meshrun.studies.sweeping.sampling import next_settings
from meshrun.studies.sweeping.scoring import monitoring
from meshrun.studies.sweeping.space import Range
from meshrun.studies.sweeping.trials import Trial

pytestmark = pytest.mark.usefixtures("bare")


def parsed(*vary):
    return space.parse(meshrun.load("tiny"), as_axes(vary))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("optimizer.learning_rate=log:1e-4..1e-1", Range(1e-4, 0.1, True, False)),
        ("optimizer.weight_decay=0..1", Range(0, 1, False, False)),
        ("optimizer.clip_norm=1 .. 5", Range(1, 5, False, False)),
        ("model.dropout=0...5", Range(0, 0.5, False, False)),
        ("steps=1.0..5", Range(1, 5, False, True)),
        ("batch_size=log:8..64", Range(8, 64, True, True)),
        ("steps=10..1e3", Range(10, 1000, False, True)),
        ("optimizer.name=sgd,muon", ["sgd", "muon"]),
        ("init_from=../a,../b", ["../a", "../b"]),
        ("augment=null,{flip: both, crop: 0.5}", [None, {"flip": "both", "crop": 0.5}]),
    ],
)
def test_ranges_log_ranges_and_choices(text, expected):
    assert list(parsed(text).values()) == [expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer.learning_rate=0.1..0.01", "LOW should be under HIGH"),
        ("optimizer.learning_rate=0..1e999", "both finite"),
        ("optimizer.learning_rate=log:0..1", "starts above 0"),
        ("optimizer.learning_rate=0.1..", "write one range"),
        ("optimizer.learning_rate=log:0.1,0.2", "write one range"),
        ("optimizer.learning_rat=0.1..1", "Did you mean 'learning_rate'"),
        ("optimizer.momentum=0.5..1", "momentum=1.0: .*less than 1"),
        ("batch_size=0.5..8", "batch_size=0.5"),
        ("dataset=shapes,digits", "dataset cannot vary"),
    ],
)
def test_a_mistake_is_named_before_any_trial(text, message):
    with pytest.raises(meshrun.InputError, match=message):
        parsed(text)


def test_batches_are_drawn_so_that_they_divide():
    values = space.with_batches_of(parsed("batch_size=10..50"), 8)
    drawn = [each.settings["batch_size"] for each in search(values, lambda batch_size: 1, 5)]
    assert (sorted(drawn), space.size(values)) == ([16, 24, 32, 40, 48], 5)
    with pytest.raises(meshrun.InputError, match="multiple of 64"):
        space.with_batches_of(parsed("batch_size=10..50"), 64)


def search(values, score, count, seed=0):
    trials = []
    for number in range(1, count + 1):
        settings = next_settings(values, trials, seed, 1)
        value = score(**settings)
        status = "diverged" if value is None else "ok"
        trials.append(Trial(number=number, settings=settings, status=status, score=value))
    return trials


def test_the_search_is_seeded_nears_the_best_and_leaves_what_diverges():
    def score(rate):
        return None if rate > 1 else abs(math.log10(rate) + 3)

    values = {"rate": Range(1e-6, 1e6, True, False)}
    trials = search(values, score, 30)
    assert trials[:8] == search(values, score, 8) != search(values, score, 8, seed=1)
    assert min(each.score for each in trials if each.status == "ok") < 0.2
    assert sum(each.status == "diverged" for each in trials[10:]) <= 4  # at random, half would


def test_no_combination_is_tried_twice():
    values = {"a": [{"x": 1}, None, 1], "b": Range(1, 3, False, True)}
    assert space.size(values) == 9
    assert len({repr(each.settings) for each in search(values, lambda a, b: b, 9)}) == 9


def test_a_trial_needs_the_median_of_three_finished_ones_after_a_quarter_of_its_steps():
    def finished(*scores, status="ok"):
        curve = [[at / len(scores), score] for at, score in enumerate(scores, 1)]
        return Trial(number=1, settings={}, status=status, curve=curve)

    two = [finished(9, 8, 7, 6, 5, 4, 3, 2), finished(4, 3, 2, 1), finished(0, status="pruned")]
    assert needed_scores(two, 10, 80) == {}
    needed = needed_scores([*two, finished(*[5] * 8)], 10, 80)
    assert needed == {20: 5, 30: 5, 40: 5, 50: 5, 60: 4, 70: 3}


def test_the_lines_drop_what_the_winner_replaced_and_keep_text_as_text():
    rules = [{"match": "^a: [b], #c$", "factor": 1e-5}]
    job = meshrun.load("mnist", {"steps": 5, "optimizer.learning_rate_factors": rules})
    optimizer = {"name": "adamw", "learning_rate": 0.01, "beta_1": 0.8}
    assert yaml_text.parse("\n".join(lines_for(job)), "") == {
        "steps": 5,
        "epochs": None,
        "optimizer": optimizer | {"learning_rate_factors": rules},
    }


@pytest.mark.parametrize("monitor", ["validation_loss", "validation_accuracy"])
@pytest.mark.parametrize("scores", [[0.5], [0, 0], [1, 1], [1e-4, 0.9, None], [None]])
def test_the_page_draws_any_scores_and_keeps_text_as_text(tmp_path, monitor, scores):
    rows = [
        {"number": at, "settings": {"a": "<b>", "n": 2}, "score": score, "metrics": {}}
        | (
            {"status": "ok", "reason": None}
            if score is not None
            else {"status": "failed", "reason": "<i>"}
        )
        for at, score in enumerate(scores, 1)
    ]
    values = {"a": ["<b>", 1], "n": Range(1, 3, True, True)._asdict()}
    document = {"monitor": monitor, "seed": 0, "space": values, "best": None, "trials": rows}
    write_sweep_page(page := tmp_path / "page.html", "tiny", document)
    text = page.read_text()
    assert text.count("<g><title>trial") == 3 * len(scores)
    assert "<b>" not in text and "<i>" not in text and "nan" not in text


@pytest.mark.parametrize(
    ("objective", "values", "expected"),
    [
        ("classification", {"tokenizer": ["bytes", "characters"]}, ("validation_loss", False)),
        ("causal_lm", {"label_smoothing": [0, 0.1]}, ("validation_loss", False)),
        ("causal_lm", {"context": [16, 32]}, ("validation_loss", True)),
        ("causal_lm", {"packing": [True, False]}, None),
        ("masked_lm", {"mask_rate": [0.1, 0.5]}, None),
        ("masked_lm", {"tokenizer": ["bytes", "characters"]}, None),
    ],
)
def test_trials_on_text_share_one_score_or_are_refused(bare, objective, values, expected):
    job = meshrun.load("tiny", {"objective": objective, "model": "gpt"})
    if expected is None:
        with pytest.raises(meshrun.InputError, match=f"differ in {next(iter(values))}"):
            monitoring(job, values)
    else:
        job, in_bits = monitoring(job, values)
        assert (job.config.monitor, in_bits) == expected
