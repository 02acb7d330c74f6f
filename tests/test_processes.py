"""What needs processes of its own: kills, several hosts, a failing disk, and life without TensorFlow."""

import contextlib
import random
import shutil
import signal
import socket
import time

import pytest

from depthjax.training import train
from depthjax.training.cost import plan_for
from experiments.processes import finish, free_port, kill_once, latest_step, start, start_hosts
from tests.helpers import SMALL_NET, as_arguments, assert_trees_close, logged, micro, saved, truncate, write_folder

WITHOUT_TENSORFLOW = "sys.modules['tensorflow'] = None"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    settings = {"num_steps": 120, "checkpoint_every": 5}
    workdir = tmp_path_factory.mktemp("unbroken")
    finish(start([*as_arguments(micro(changes=settings)), "--workdir", workdir], prelude=WITHOUT_TENSORFLOW))
    return settings, workdir


@pytest.mark.parametrize("pipeline", ["memory", "tfds"])
def test_a_killed_run_ends_bit_for_bit_where_an_unbroken_one_does(unbroken, tmp_path, pipeline):
    arguments, rng = as_arguments(micro(changes=unbroken[0] | {"pipeline": pipeline})), random.Random(0)
    for during_save in (True, False):
        kill_once(arguments, tmp_path, rng, during_save=during_save, within_s=0.1)
    assert 0 < latest_step(tmp_path) < 120
    finish(start([*arguments, "--workdir", tmp_path]))
    assert_trees_close(saved(tmp_path), saved(unbroken[1]))
    assert logged(tmp_path, "loss") == logged(unbroken[1], "loss")


def test_help_imports_no_numerical_library():
    assert "predict" in finish(start(["--help"], prelude="sys.modules['jax'] = sys.modules['numpy'] = None"))


def test_evaluation_and_prediction_need_no_tensorflow(cli, unbroken, tmp_path):
    write_folder(tmp_path / "in")
    cli("prepare", "folder", tmp_path / "in", "--data-dir", tmp_path / "d")
    model = "--model", unbroken[1], "--model-class", SMALL_NET
    command = ["eval", *model, "--data", f"folder:{tmp_path / 'd'}", "--protocol", "plain"]
    assert "4 scored" in finish(start(command, prelude=WITHOUT_TENSORFLOW))
    command = ["predict", *model, tmp_path / "in/test/left", "--out", tmp_path / "o"]
    assert "4 of 4" in finish(start(command, prelude=WITHOUT_TENSORFLOW))


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    root = tmp_path_factory.mktemp("one_device")
    settings = {"num_steps": 3, "checkpoint_every": 1, "data.sources": (write_folder(root / "data", 20),)}
    finish(start([*as_arguments(micro(changes=settings)), "--workdir", root / "run"]))
    return settings, root / "run"


@pytest.mark.parametrize("parallel", ["pmap", "jit"])
def test_one_device_four_devices_and_two_hosts_agree(one_device, tmp_path, parallel):
    settings = micro(changes=one_device[0] | {"parallel": parallel})
    train(settings, tmp_path / "four")
    # The two hosts take over a run that one device began.
    shutil.copytree(one_device[1], tmp_path / "hosts", ignore=shutil.ignore_patterns("2", "3"))
    outputs = list(map(finish, start_hosts([*as_arguments(settings), "--workdir", tmp_path / "hosts"], 2, 2)))
    assert ["from step 1 on 4" in output for output in outputs] == [True, False]
    for workdir in (tmp_path / "four", tmp_path / "hosts"):
        assert_trees_close(saved(workdir), saved(one_device[1]), 1e-3)
        for key in ("loss", "gradient_norm", "validation/abs_rel", "validation/num_images"):
            assert logged(workdir, key) == pytest.approx(logged(one_device[1], key), rel=1e-3)
        assert len((workdir / "metrics.jsonl").read_text().splitlines()) == 4


def test_sigterm_on_one_host_saves_and_ends_both(tmp_path):
    hosts = start_hosts([*as_arguments(micro(changes={"num_steps": 20_000})), "--workdir", tmp_path], 2, 2)
    while not (tmp_path / "metrics.jsonl").exists() and hosts[0].poll() is None:
        time.sleep(0.05)
    hosts[1].send_signal(signal.SIGTERM)
    assert "the same command resumes it" in "".join(map(finish, hosts))
    assert 0 < latest_step(tmp_path) == max(logged(tmp_path, "loss")) < 20_000


def two_hosts(root, first, second):
    commands = [[*as_arguments(micro(changes=changes)), "--workdir", root / "run"] for changes in (first, second)]
    return start_hosts(commands[0], 2, 1, commands[1])


def test_ctrl_c_ends_a_host_that_waits_for_the_others(tmp_path):
    port = free_port()
    peers = "--coordinator", f"127.0.0.1:{port}", "--num-processes", 2, "--process-id", 0
    host = start([*as_arguments(micro()), "--workdir", tmp_path, *peers])
    while host.poll() is None:
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            break
        time.sleep(0.05)
    host.send_signal(signal.SIGINT)
    assert "waiting up to five minutes" in finish(host, -signal.SIGINT)


def test_sigterm_ends_hosts_that_are_starting_up(tmp_path):
    hosts = two_hosts(tmp_path, {}, {})
    while not (tmp_path / "run/.lock").exists() and hosts[0].poll() is None:
        time.sleep(0.01)
    for host in hosts:
        host.send_signal(signal.SIGTERM)
    for host in hosts:
        finish(host, -signal.SIGTERM)


def test_ctrl_c_on_one_host_that_is_starting_up_leaves_none_waiting(tmp_path):
    hosts = two_hosts(tmp_path, {}, {})
    while not (tmp_path / "run/.lock").exists() and hosts[0].poll() is None:
        time.sleep(0.01)
    hosts[1].send_signal(signal.SIGINT)
    finish(hosts[1], 130)
    finish(hosts[0], 1)


def test_hosts_with_other_settings_are_refused(tmp_path):
    for host in two_hosts(tmp_path, {"seed": 1}, {"seed": 2}):
        assert "seed: 1 and 2" in finish(host, 2)


@pytest.mark.parametrize(("split", "where"), [("train", ""), ("validation", " in source 1's validation frames")])
def test_hosts_with_other_depth_under_the_same_names_are_refused(tmp_path, split, where):
    sources = [write_folder(tmp_path / name, 2, splits=("train", "validation")) for name in "ab"]
    write_folder(tmp_path / "b", 2, splits=(split,), scale=1000)
    for host in two_hosts(tmp_path, *({"data.sources": (source,)} for source in sources)):
        assert f"b: has other frames than on host 0; their mean depth{where} is" in finish(host, 2)


def test_a_frame_that_one_host_cannot_read_stops_both_and_spoils_no_checkpoint(tmp_path):
    settings = {"num_steps": 5, "checkpoint_every": 1, "pipeline": "tfds", "data.validation": False}
    first, second = (settings | {"data.sources": (write_folder(tmp_path / name, 40),)} for name in "ab")
    late = plan_for(micro(changes=second), 2).sampler().indices(3)[-1]
    broken = truncate(tmp_path / f"b/train/left/f{late:02d}.png")
    for host in two_hosts(tmp_path, first, second):
        assert f"host 1: {broken}: cannot read" in finish(host, 2)
    assert latest_step(tmp_path / "run") == 3


def test_a_ctrl_c_that_python_drops_still_ends_the_command():
    dropped = """
import signal, time, weakref
from depthjax.cli import commands
def wait(args):
    weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
    for _ in range(500):
        time.sleep(0.01)
commands.run_compare = wait
"""
    assert "Traceback" not in finish(start(["compare", "a", "b"], prelude=dropped), 130)


def test_a_save_that_fails_gives_one_message_and_keeps_the_earlier_checkpoints(tmp_path):
    settings = {"model.features": 64, "keep_checkpoints": 1, "data.validation": False}
    train(micro(changes=settings | {"num_steps": 1}), tmp_path)
    before = saved(tmp_path)
    limited = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    arguments = [*as_arguments(micro(changes=settings | {"num_steps": 2})), "--workdir", tmp_path]
    output = finish(start(arguments, prelude=limited), 2)
    assert "cannot save a checkpoint" in output
    assert "Traceback" not in output
    assert_trees_close(saved(tmp_path), before)
