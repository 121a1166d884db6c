from dataclasses import replace

from meshrun.formats.events import EpochEnded, StepEnded, Trained
from meshrun.tracking.points import new_points


def epoch(number, accuracy):
    return EpochEnded.from_json({"epoch": number, "validation_accuracy": accuracy})


def trained(epochs, accuracy):
    return Trained.from_json({"epochs": epochs, "validation_accuracy": accuracy})


def curve(*events, name="validation_accuracy"):
    marks = {}
    points = [point for event in events for point in new_points(event, marks)]
    return [(step, value) for each, value, step in points if each == name]


def test_a_replayed_step_keeps_its_first_value():
    steps = [
        StepEnded.from_json({"step": n, "loss": x}) for n, x in [(1, 9), (2, 8), (2, 7), (3, 6)]
    ]
    assert curve(*steps, name="loss") == [(1, 9), (2, 8), (3, 6)]


def test_the_curve_ends_with_the_kept_models_figure_once():
    assert curve(epoch(1, 0.5), trained(1, 0.5)) == [(1, 0.5)]
    ending = [epoch(2, 0.4), trained(2, 0.5)]
    assert curve(epoch(1, 0.5), *ending, *ending) == [(1, 0.5), (2, 0.4), (3, 0.5)]


def test_an_epoch_that_was_cut_short_has_one_point():
    cut, whole = [epoch(1, 0.3), trained(1, 0.3)], [epoch(1, 0.5), epoch(2, 0.6), trained(2, 0.6)]
    assert curve(*cut, *whole) == [(1, 0.3), (2, 0.6)]


def test_the_kept_models_point_hides_no_epoch_of_a_resumed_run():
    stops = [event for x in (0.1, 0.2, 0.3) for event in (epoch(1, x), trained(1, x))]
    found = curve(*stops, epoch(2, 0.6), epoch(3, 0.7), trained(3, 0.7))
    assert found == [(1, 0.1), (2, 0.2), (2, 0.3), (2, 0.6), (3, 0.7)]


def test_a_long_run_sends_only_its_logged_steps():
    steps = [StepEnded.from_json({"step": n, "loss": 1}) for n in (10_000, 10_001, 10_020)]
    steps[-1] = replace(steps[-1], throughput=5)
    assert curve(*steps, name="loss") == [(10_000, 1), (10_020, 1)]


def test_every_score_ends_with_the_kept_epochs_even_where_the_accuracy_is_the_same():
    scores = [{"validation_accuracy": 1, "validation_loss": x, "train_loss": 2 * x} for x in (1, 3)]
    events = [EpochEnded.from_json({"epoch": n, **each}) for n, each in enumerate(scores, 1)]
    events.append(Trained.from_json({"epochs": 2, **scores[0]}))
    assert curve(*events) == [(1, 1), (2, 1)]
    assert curve(*events, name="validation_loss") == [(1, 1), (2, 3), (3, 1)]
    assert curve(*events, name="train_loss") == [(1, 2), (2, 6), (3, 2)]


def test_validations_within_an_epoch_and_the_gradients_norm_are_charted_by_step():
    keys = {"epoch": 1, "by_step": True}
    validations = [
        EpochEnded.from_json(keys | {"step": step, "validation_accuracy": accuracy})
        for step, accuracy in [(5, 0.6), (5, 0.1), (10, 0.4)]
    ]
    assert curve(*validations, trained(1, 0.6)) == [(5, 0.6), (10, 0.4), (10, 0.6)]
    step = StepEnded.from_json({"step": 20, "loss": 1, "throughput": 1, "gradient_norm": 3})
    assert curve(step, name="gradient_norm") == [(20, 3)]
