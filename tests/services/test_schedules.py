from types import SimpleNamespace

import pytest

from meshrun import InputError
from meshrun.services.schedules import retraining_schedules, superseded


def test_each_experiment_with_the_key_has_a_schedule_whatever_else_is_wrong(bare):
    bare.params.write_text(
        "experiments:\n"
        "  My_Set: {retrain: {cron: '30 6 * * 1', timezone: Asia/Tokyo}, epocs: 1}\n"
        "  my-set: {retrain: {margin: 0.01}}\n"
        "  by-hand: {retrain: {cron: null}}\n"
        "  plain: {}\n"
    )
    found = retraining_schedules(bare).values()
    assert [(s["parameters"]["experiment"], s["cron"], s["timezone"]) for s in found] == [
        ("My_Set", "30 6 * * 1", "Asia/Tokyo"),
        ("my-set", "0 2 * * *", "UTC"),
    ]
    assert len({schedule["slug"] for schedule in found}) == 2
    bare.params.write_text("experiments: {a: {retrain: {cron: '0 25 * * *'}}}")
    with pytest.raises(InputError, match=r"experiments\.a\.retrain\.cron"):
        retraining_schedules(bare)


def test_of_missed_runs_each_experiment_keeps_its_latest_and_those_asked_for():
    runs = [
        SimpleNamespace(
            id=at,
            deployment_id=0,
            expected_start_time=9 - at,
            parameters={"experiment": name},
            auto_scheduled=at != 4,
        )
        for at, name in enumerate("aabba")
    ]
    assert {run.id for run in superseded(runs)} == {1, 3}
