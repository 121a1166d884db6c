from types import SimpleNamespace

import pytest

from meshrun import InputError
from meshrun.services.schedules import check_schedules, from_yaml, retraining_schedules, superseded


def test_each_experiment_with_the_key_has_a_schedule_whatever_else_is_wrong(bare):
    bare.params.write_text(
        "experiments:\n"
        "  My_Set: {retrain: {cron: '30 6 * * 1', timezone: Asia/Tokyo}, epocs: 1}\n"
        "  my-set: {retrain: {margin: 0.01}}\n"
        "  by-hand: {retrain: {cron: null}}\n"
        "  plain: {}\n"
    )
    found = retraining_schedules(bare)[0].values()
    assert [(s.parameters["experiment"], s.cron, s.timezone) for s in found] == [
        ("My_Set", "30 6 * * 1", "Asia/Tokyo"),
        ("my-set", "0 2 * * *", "UTC"),
    ]
    assert len({schedule.slug for schedule in found}) == 2
    bare.params.write_text("experiments: {a: {retrain: {cron: '0 25 * * *'}}}")
    with pytest.raises(InputError, match=r"experiments\.a\.retrain\.cron"):
        check_schedules(bare)
    assert check_schedules(bare, strict=False) == {}


def test_a_schedule_of_prefect_yaml_is_taken_as_prefect_deploy_takes_it():
    made = from_yaml({"cron": "0 1 * * *", "timezone": "UTC", "active": False}, "one")
    assert (made.schedule.cron, made.active, made.slug) == ("0 1 * * *", False, "one")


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
