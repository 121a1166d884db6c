"""Runs of several processes: on this machine, and as hosts in network namespaces."""

import re
import sys
from contextlib import ExitStack
from ipaddress import ip_address

import psutil
import pytest

from benchmarks import chaos
from benchmarks.regress import slowed
from tests import namespaces, nfs
from tests.long_runs import (
    PARAMS,
    TWO,
    assert_as_if_unbroken,
    losses,
    saved_steps,
    settings,
    train,
    wait_for_checkpoint,
    workers,
)
from tests.workspaces import all_gone, descendants, events, read, wait_for

pytestmark = pytest.mark.heavy
SHARDED = (*TWO, "sharding=fsdp", "stop_at_step=200")
# Gloo gives JAX's hosts 30 s to find each other, from when the first of them begins a step.
LATE_MODEL = """\
import functools, time
import jax, keras

@functools.cache
def dawdle():
    time.sleep(35 * jax.process_index())

def build(input_shape, num_classes):
    dawdle()
    layers = [keras.layers.Flatten(), keras.layers.Dense(num_classes)]
    return keras.Sequential([keras.Input(input_shape), *layers])
"""


@pytest.fixture(scope="module")
def shell(new_workspace):
    return new_workspace(PARAMS)


@pytest.fixture(scope="module")
def unbroken(shell):
    return shell.json(*train("unbroken", *SHARDED)[1:])


def assert_on_loopback(process):
    listening = [
        ip_address(each.laddr.ip)
        for member in [psutil.Process(process.pid), *descendants(process)]
        for each in member.net_connections()
        if each.status == psutil.CONN_LISTEN
    ]
    assert listening
    assert all((getattr(each, "ipv4_mapped", None) or each).is_loopback for each in listening)


def test_each_host_writes_only_its_shards(shell, unbroken):
    last = shell.root / "unbroken/checkpoints/step-00000200"
    first, second = (
        {piece["name"]: piece for piece in read(last / f"shards-{host}.json")["pieces"]}
        for host in (0, 1)
    )
    for name in ("weights/large_k/kernel", "slots/large_k/kernel/0"):
        assert first[name]["shape"] == second[name]["shape"] == [6, 6, 24, 16]
        assert (first[name]["offset"][-1], second[name]["offset"][-1]) == (0, 16)
    assert all(piece["shape"] != piece["whole"] for piece in second.values())


def test_mlflow_has_one_run_with_each_hosts_throughput(shell, unbroken):
    run = shell.mlflow().get_run(unbroken["mlflow_run_id"])
    assert run.data.metrics["processes"] == unbroken["processes"] == 2
    assert min(run.data.metrics[f"host_{host}/throughput"] for host in (0, 1)) > 0
    assert re.fullmatch(r"host 0 .*; host 1 .*", run.data.tags["hosts"])


@pytest.mark.full
def test_a_host_that_dies_or_freezes_is_named_and_all_start_again(shell, unbroken):
    folder = shell.root / "faults"
    with shell.start(*train(folder, *SHARDED, "stall_seconds=5")) as process:
        wait_for_checkpoint(folder, process)
        first = workers(process)
        assert_on_loopback(process)
        first[1].kill()
        (resumed,) = wait_for(lambda: events(folder, "resumed"))
        wait_for(lambda: len(losses(folder)) > resumed["step"] + 10)
        second = workers(process)
        second[0].suspend()
        assert process.wait() == 0
    assert all_gone(first + second)
    died, froze = (event["reason"] for event in events(folder, "resumed"))
    assert re.match(r"host 1 .*SIGKILL", died)
    assert re.match(r"host 0 .* no sign of life", froze)
    assert_as_if_unbroken(shell, folder, unbroken)


@pytest.mark.full
def test_a_host_that_is_late_for_the_first_step_is_waited_for(shell):
    (shell.root / "late_model.py").write_text(LATE_MODEL)
    result = shell.json(*train("late", *TWO, "model=late_model:build", "stop_at_step=2")[1:])
    assert result["steps"] == 2
    assert not events(result["run_dir"], "resumed")


@pytest.mark.full
def test_a_few_random_kills(shell, unbroken):
    """Of a worker, and of every process. The tests of resuming kill the command alone."""
    run = ["long", *settings(*SHARDED)]
    trials = [chaos.trial(shell.root, run, seed, unbroken["steps"]) for seed in (1, 2)]
    assert [trial.weights for trial in trials] == [unbroken["weights_sha256"]] * 2
    assert trials[0].phase == chaos.WRITING


@pytest.mark.parametrize(
    ("overrides", "told"),
    [
        (["engine=torch_xla"], "all-reduce"),
        (["devices=3"], "processes"),
        (["engine=tensorflow", "devices=4"], "Set devices=2, or processes=4"),
    ],
)
def test_what_cannot_run_as_several_processes_is_refused(shell, overrides, told):
    assert told in shell.run(*train("refused", *TWO, *overrides), status=2).stderr
    assert not (shell.root / "refused").exists()


@pytest.mark.full
@namespaces.needs_namespaces
def test_two_processes_give_the_losses_of_one(shell):
    choice = ["--engines=jax", "--processes=2", "--devices=2", "--plans=data", "--json"]
    with namespaces.host() as host:
        done = shell.run(*host.command("meshrun", "verify", "long", *choice))
    assert '"name": "jax, 2 cpu, data, 2 processes"' in done.stdout
    assert '"verdict": "agree"' in done.stdout


@pytest.mark.full
@namespaces.needs_namespaces
def test_tensorflow_says_where_it_listens_and_restarts_to_the_same_weights(shell, unbroken):
    how, folder = (*TWO, "engine=tensorflow", "stop_at_step=100"), shell.root / "tensorflow"
    with namespaces.host() as host:
        done = shell.run(*host.command(*train("tensorflow-unbroken", *how)))
        assert "listen on every network interface" in done.stderr
        with shell.start(*host.command(*train(folder, *how))) as process:
            wait_for_checkpoint(folder, process)
            workers(process)[1].kill()
            assert process.wait() == 0
    assert_as_if_unbroken(shell, folder, read(shell.root / "tensorflow-unbroken/result.json"))
    assert losses(folder)[:20] == pytest.approx(losses(unbroken["run_dir"])[:20], rel=2e-3)


@pytest.mark.full
def test_torch_listens_on_loopback_and_restarts_to_the_same_weights(shell):
    how = (
        *TWO,
        "engine=torch",
        "sharding=fsdp",
        "accumulate=2",
        "checkpoint_every=10",
        "stop_at_step=50",
    )
    expected, folder = shell.json(*train("torch-unbroken", *how)[1:]), shell.root / "torch"
    with shell.start(*train(folder, *how)) as process:
        wait_for_checkpoint(folder, process)
        assert_on_loopback(process)
        workers(process)[1].kill()
        assert process.wait() == 0
    assert re.match(r"host 1 .*SIGKILL", events(folder, "resumed")[0]["reason"])
    assert_as_if_unbroken(shell, folder, expected)


@pytest.fixture
def join(shell, new_workspace):
    """Start `meshrun join` on two hosts, which have their own workspaces and share one folder.

    Each sees shared/ as a client of NFS would.
    """
    shells = [shell, new_workspace(PARAMS)]
    with namespaces.two_hosts() as hosts, ExitStack() as stack:

        def start(number, folder, *overrides):
            where = [f"--out={folder}", f"--host={number}", f"--address={hosts[number].address}"]
            command = ["meshrun", "join", "long", *where, *settings(*overrides)]
            env = nfs.mounted(shell.root / "shared", f"host-{number}") | shells[number].env
            return stack.enter_context(
                shells[number].start(*hosts[number].command(*command), **env)
            )

        start.hosts, start.shells = hosts, shells
        yield start


@namespaces.needs_namespaces
def test_two_hosts_on_nfs_outlive_a_cut_network_and_a_preemption(shell, unbroken, join):
    folder, how = shell.root / "shared/joined", (*SHARDED, "stall_seconds=5")
    second, first = join(1, folder, *how), join(0, folder, *how)
    wait_for_checkpoint(folder, first)
    join.hosts[1].run("ip", "link", "set", "link0", "down")
    (cut,) = wait_for(lambda: events(folder, "resumed"))
    assert re.match(r"the network is cut: host 1 \(.*10.77.0.2\) has not reached", cut["reason"])
    join.hosts[1].run("ip", "link", "set", "link0", "up")

    wait_for(lambda: len(losses(folder)) > cut["step"] + 10)
    second.terminate()
    assert second.wait() == 143
    preempted = wait_for(lambda: events(folder, "resumed")[1:])[0]
    assert preempted["step"] == saved_steps(folder)[-1] == len(losses(folder))
    assert (join(1, folder, *how).wait(), first.wait()) == (0, 0)
    assert_as_if_unbroken(shell, folder, unbroken)
    assert not (join.shells[1].root / "mlflow.db").exists()
    assert nfs.writers(folder.parent)[folder / "events.jsonl"] == {("host-0", first.pid)}


@namespaces.needs_namespaces
def test_hosts_that_disagree_are_refused_before_the_first_step(shell, join, tmp_path):
    other, folder = join.shells[1], shell.root / "disagreeing"
    other.edit("test_examples: 50", "test_examples: 60")
    (found := tmp_path / "scipy-0.1.dist-info").mkdir()
    (found / "METADATA").write_text("Name: scipy\nVersion: 0.1\n")
    other.env["PYTHONPATH"] = str(tmp_path)
    first, second = join(0, folder, *TWO), join(1, folder, *TWO, "seed=7")
    assert (first.wait(), second.wait()) == (2, 2)
    for told in (each.background_log.read_text() for each in join.shells):
        assert re.search(r'seed: host 1 .* has "7", and the run has "0"', told)
        assert "the data's fingerprint: host 1" in told
        assert re.search(r'the version of scipy: host 1 .* has "0.1"', told)
    assert not losses(folder)


@pytest.mark.full
@namespaces.needs_namespaces
def test_a_host_that_lags_is_named(shell, join, tmp_path):
    folder, how = shell.root / "lagging", (*TWO, "sharding=fsdp", "epochs=999")
    slow = slowed(sys.executable, 0.25, tmp_path)
    first = join(0, folder, *how)
    join(1, folder, *how, f"python={slow}")
    wait_for(lambda: events(folder, "lagging"))
    first.terminate()
    first.wait()
    assert shell.mlflow_run(folder).data.tags["lagging_host"].startswith("host 1 ")
