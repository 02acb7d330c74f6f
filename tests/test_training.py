"""The loop, in this process."""

import dataclasses
import itertools
import json
import logging
import os
import shutil
import signal
import types
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import depthjax
from depthjax import InputError, config, files, runtime
from depthjax.data.readers import synthetic
from depthjax.evaluation.api import plan as evaluation_plan
from depthjax.inference import serving
from depthjax.models import DepthOutput, registry
from depthjax.storage import checkpoints, weights
from depthjax.training import hosts, loop, train
from depthjax.training.placement import JitPlacement
from depthjax.training.plan import Plan
from tests.helpers import (
    ROOT,
    SCENES,
    SMALL_NET,
    as_arguments,
    assert_trees_close,
    logged,
    micro,
    save_image,
    saved,
    scene,
    swap_views,
    truncate,
    write_folder,
)

TEMPORAL = {"ablation": "tnf", "num_steps": 1, "model.stages": 1}
EVERY_TWO = {"checkpoint_every": 2, "optimizer.schedule": "step", "optimizer.decay_at": (), "optimizer.warmup": 0}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(micro(changes=EVERY_TWO), workdir := tmp_path_factory.mktemp("finished"))
    return workdir


@pytest.fixture(scope="module")
def temporal(tmp_path_factory):
    train(micro("V2Depth", TEMPORAL), workdir := tmp_path_factory.mktemp("temporal"))
    return workdir


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def intercept_batches(monkeypatch, change):
    """Passes each step, counted from 1, and its batch through `change`."""
    batches = Plan.batches
    wrapped = lambda self, start: (change(step, batch) for step, batch in enumerate(batches(self, start), start + 1))
    monkeypatch.setattr(Plan, "batches", wrapped)


def before_each_step(monkeypatch, act):
    """Calls `act` with each step, counted from 1, as it is launched. Its batch was read earlier."""
    mapped = JitPlacement.map

    def watched(self, step):
        step, count = mapped(self, step), itertools.count(1)
        return lambda *arguments: (act(next(count)), step(*arguments))[1]

    monkeypatch.setattr(JitPlacement, "map", watched)


def poisoned(batch):
    return batch._replace(camera=batch.camera._replace(fx=batch.camera.fx * np.nan))


@pytest.mark.parametrize(("name", "inside"), [("V2Depth", "attention"), ("PMPNet", "movements")])
def test_a_run_learns_and_logs(runs, name, inside):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    losses = list(logged(runs(name), "depth").values())
    assert np.mean(losses[-5:]) < 0.9 * np.mean(losses[:5])
    assert logged(runs(name), "validation/num_images") == {10: 2, 20: 2}
    assert min(logged(runs(name), "images_per_second").values()) > 0
    tags = EventAccumulator(str(runs(name) / "tensorboard")).Reload().Tags()["tensors"]
    assert {"loss", "depth_pictures", "validation/abs_rel", f"inside/{inside}"} <= set(tags)
    stored = json.loads((runs(name) / "run.json").read_text())
    assert (stored["environment"]["versions"]["jax"], stored["environment"]["devices"]) == (jax.__version__, 4)
    assert stored["model"]["canonical_focal"] == pytest.approx(0.58 * 96)


def test_each_step_takes_its_own_rate_across_a_resume(tmp_path):
    halving = {"optimizer.schedule": "step", "optimizer.decay_at": (0.5, 0.75), "optimizer.warmup": 0}
    for steps in (1, 4):
        train(micro(changes=halving | {"num_steps": steps}), tmp_path)
    assert logged(tmp_path, "learning_rate") == pytest.approx({1: 5e-3, 2: 5e-3, 3: 2.5e-3, 4: 1.25e-3})


def test_the_best_checkpoint_is_the_best_on_validation(tmp_path, monkeypatch):
    scores = iter([0.5, 0.2, 0.3, 0.25])
    monkeypatch.setattr(loop.validation, "validate", lambda *_: {"abs_rel": next(scores), "delta1": 0})
    for steps in (6, 8):
        train(micro(changes=EVERY_TWO | {"validation.every": 2, "num_steps": steps}), tmp_path)
    assert checkpoints.steps(files.location(tmp_path / "checkpoints")) == [4, 6, 8]
    for best, step in ((True, 4), (False, 8)):
        assert_trees_close(
            depthjax.load(tmp_path, best=best, model_class=SMALL_NET).variables, saved(tmp_path, step)["variables"]
        )


def test_a_run_whose_checkpoints_were_deleted_keeps_its_log_and_one_killed_in_its_first_save_resumes(tmp_path):
    settings = lambda steps: micro(changes=EVERY_TWO | {"validation.every": 2, "num_steps": steps})
    train(settings(2), tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(InputError, match="has its best weights, but no checkpoint"):
        train(settings(2), tmp_path)
    assert max(logged(tmp_path, "loss")) == 2
    (tmp_path / "checkpoints").mkdir()
    with pytest.raises(InputError, match="has its best weights, but no checkpoint"):
        train(settings(1), tmp_path)
    assert train(settings(2), tmp_path) == 2
    shutil.rmtree(tmp_path / "checkpoints/2")
    (tmp_path / "best/2").rename(tmp_path / "best/4")
    with pytest.raises(InputError, match="has its best weights, but no checkpoint"):
        train(settings(2), tmp_path)


def test_raising_num_steps_continues_exactly_and_a_finished_run_is_left_alone(cli, finished, tmp_path):
    train(micro(changes=EVERY_TWO | {"num_steps": 3}), tmp_path)
    assert train(micro(changes=EVERY_TWO), tmp_path) == 6
    assert_trees_close(saved(tmp_path), saved(finished))
    before = (tmp_path / "run.json").read_bytes(), logged(tmp_path, "loss")
    assert "has finished" in cli(*as_arguments(micro(changes=EVERY_TWO | {"num_steps": 2})), "--workdir", tmp_path)
    assert ((tmp_path / "run.json").read_bytes(), logged(tmp_path, "loss")) == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_the_run_resumes_exactly(finished, tmp_path, monkeypatch, number):
    handler = signal.getsignal(number)
    before_each_step(monkeypatch, lambda step: step == 1 and os.kill(os.getpid(), number))
    # Step 2 carries the request, and two more are queued by the time that its outcome is read.
    assert train(micro(changes=EVERY_TWO | {"checkpoint_every": 100}), tmp_path) == 4
    assert signal.getsignal(number) is handler
    train(micro(changes=EVERY_TWO), tmp_path)
    assert_trees_close(saved(tmp_path), saved(finished))
    assert logged(tmp_path, "loss") == logged(finished, "loss")


def test_a_log_that_cannot_be_written_stops_the_run(cli, tmp_path, monkeypatch):
    before_each_step(monkeypatch, lambda step: step == 1 and (tmp_path / "metrics.jsonl").mkdir())
    assert "metrics.jsonl" in cli(*as_arguments(micro(changes={"num_steps": 20_000})), "--workdir", tmp_path, status=2)


def test_mistakes_in_joining_hosts_are_explained(cli, tmp_path, monkeypatch):
    arguments = *as_arguments(micro()), "--workdir", tmp_path
    peers = "--coordinator", "127.0.0.1", "--num-processes", 1, "--process-id", 0
    assert "should be HOST:PORT" in cli(*arguments, *peers, status=2)
    monkeypatch.setattr(jax, "devices", lambda: [types.SimpleNamespace(process_index=index) for index in (0, 1, 1)])
    with pytest.raises(InputError, match="the hosts have 1, 2 devices"):
        hosts.require_equal_devices()


def test_frames_that_changed_under_their_names_are_refused_and_moved_ones_are_not(cli, tmp_path):
    write_folder(tmp_path / "a", splits=("train",))
    attempt = lambda name, **options: cli(
        *as_arguments(micro(changes={"data.sources": (f"folder:{tmp_path / name}",)})),
        "--workdir",
        tmp_path / "run",
        **options,
    )
    attempt("a")
    cli("prepare", "folder", tmp_path / "a", "--data-dir", tmp_path / "prepared")
    assert "has finished" in attempt("prepared")
    table = tmp_path / "a/train/cameras.csv"
    original = table.read_text()
    for old, new, message in (
        (",256,", ",1000,", "mean depth was"),
        (",1.5,", ",1.2,", "baseline was 1.5, and is now 1.2"),
    ):
        table.write_text(original.replace(old, new))
        assert message in attempt("a", status=2)
    table.write_text(original)
    save_image(tmp_path / "a/train/left/f01.png", np.zeros((32, 96, 3), np.uint8))
    assert "mean brightness was" in attempt("a", status=2)


def test_swapped_sources_and_changed_validation_truth_are_refused_on_resuming(cli, tmp_path):
    a, b = (write_folder(tmp_path / str(scale), 10, splits=("train",), scale=scale) for scale in (256, 512))
    attempt = lambda *sources, **options: cli(
        *as_arguments(micro(changes={"data.sources": sources, "num_steps": 1})), "--workdir", tmp_path / "w", **options
    )
    attempt(a, b)
    assert "mean depth in source 1 was" in attempt(b, a, status=2)
    save_image(tmp_path / "512/train/depth/f09.png", np.full((32, 96), 9, np.uint16))
    assert "mean depth in source 2's validation frames was" in attempt(a, b, status=2)


def test_validation_truth_that_has_gone_is_refused_on_resuming(cli, tmp_path):
    source = write_folder(tmp_path / "a", 2, splits=("train", "validation"))
    command = *as_arguments(micro(changes={"data.sources": (source,), "num_steps": 1})), "--workdir", tmp_path / "w"
    cli(*command)
    shutil.rmtree(tmp_path / "a/validation/depth")
    assert "with truth in source 1's validation frames was 1, and is now 0" in cli(*command, status=2)


@pytest.mark.parametrize("stereo", [True, False])
def test_right_images_that_changed_are_refused_only_by_a_run_that_reads_them(cli, tmp_path, stereo):
    source, right = write_folder(tmp_path / "a", splits=("train",)), tmp_path / "a/train/right"
    settings = micro(changes={"data.sources": (source,), "num_steps": 1, "loss.photometric": float(stereo)})
    command = *as_arguments(settings), "--workdir", tmp_path / "run"
    cli(*command)
    for change, message in (
        (lambda: save_image(right / "f01.png", np.zeros((32, 96, 3), np.uint8)), "brightness in the second view was"),
        ((right / "f01.png").unlink, "with a second view was 1, and is now 0.75"),
        (lambda: right.rename(tmp_path / "elsewhere"), "with a second view was 1, and is now 0."),
    ):
        change()
        assert (message if stereo else "has finished") in cli(*command, status=2 * stereo)
    cli(*command[:-1], tmp_path / "without")
    (tmp_path / "elsewhere").rename(right)
    printed = cli(*command[:-1], tmp_path / "without", status=2 * stereo)
    assert ("with a second view was 0, and is now 0.75" if stereo else "has finished") in printed


def test_next_frames_that_changed_are_refused_by_a_run_that_reads_them(temporal, monkeypatch):
    render = synthetic.render

    def darker(*scene):
        image, depth = render(*scene)
        return image // 2 if scene[3] else image, depth

    monkeypatch.setattr(synthetic, "render", darker)
    with pytest.raises(InputError, match="brightness in the second view was"):
        train(micro("V2Depth", TEMPORAL), temporal)


def test_brackets_in_the_work_directory_lose_no_checkpoint(finished, tmp_path):
    for steps in (4, 6):
        train(micro(changes=EVERY_TWO | {"num_steps": steps, "tensorboard": True}), tmp_path / "runs [new]/a")
    assert_trees_close(saved(tmp_path / "runs [new]/a"), saved(finished))
    assert depthjax.load(tmp_path / "runs [new]/a", best=True, model_class=SMALL_NET).metric


def test_faults_of_the_validation_frames_and_of_stereo_are_told_at_the_start(cli, tmp_path):
    source = write_folder(tmp_path / "a", 10, splits=("train",), scale=1)
    command = *as_arguments(micro(changes={"data.sources": (source,), "num_steps": 1})), "--workdir"
    swap_views(tmp_path / "a/train")
    printed = cli(*command, tmp_path / "far", "--config.loss.photometric=1")
    assert "no validation frame has truth in the range of plain, 0.001 to 80 m" in printed
    assert "look swapped" in printed
    truncate(tmp_path / "a/train/left/f09.png")
    for options in ((), ("--dry-run",)):
        assert "f09.png: cannot read" in cli(*command, tmp_path / "cut", *options, status=2)
    assert not (tmp_path / "cut/checkpoints").exists()


def test_changed_settings_or_data_and_a_second_run_are_refused(cli, copy, finished):
    attempt = lambda changes: cli(*as_arguments(micro(changes=EVERY_TWO | changes)), "--workdir", copy, status=2)
    assert "model.features: 4 in the run, 5 now" in attempt({"model.features": 5})
    assert "other frames" in attempt({"data.sources": (SCENES.replace("20", "21"),)})
    with files.locked(files.location(copy), wait=False):
        assert "another run is using it" in attempt({"num_steps": 9})
    assert (copy / "run.json").read_bytes() == (finished / "run.json").read_bytes()


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl"])
def test_another_programs_files_are_not_replaced(cli, tmp_path, name):
    (tmp_path / name).write_text('{"step": 5}\n')
    assert "run.json" in cli(*as_arguments(micro()), "--workdir", tmp_path, status=2)
    assert (tmp_path / name).read_text() == '{"step": 5}\n'


def test_a_run_starts_from_the_backbone_weights_and_draws_the_rest(tmp_path):
    changes = {"backbone_weights": str(tmp_path / "w.safetensors"), "ablation": "idp", "model.encoder_blocks": (0, 0)}
    norm = {f"bn1.{name}": np.full(4, 7, np.float32) for name in ("weight", "bias", "running_mean", "running_var")}
    safetensors.numpy.save_file(
        {"conv1.weight": np.full((4, 3, 7, 7), 7, np.float32), **norm}, changes["backbone_weights"]
    )
    plan = depthjax.training.cost.plan_for(micro("V2Depth", changes), 4)
    variables = depthjax.training.startup.starting_state(plan, files.location(tmp_path)).variables
    assert {
        leaf.mean() for tree in variables.values() for leaf in jax.tree.leaves(tree["feature_net"]["resnet18"])
    } == {7}
    assert 0 < variables["params"]["depth_head"]["Conv_0"]["kernel"].std() < 1


def _swap_in_older_weights(step):
    shutil.rmtree(step / "variables")
    shutil.copytree(step.with_name("4") / "variables", step / "variables")


@pytest.mark.parametrize(
    "damage",
    [
        lambda step: [truncate(path) for path in step.glob("variables/**/d/*")],
        lambda step: truncate(step / "manifest/metadata"),
        lambda step: truncate(step / "_CHECKPOINT_METADATA") and shutil.rmtree(step / "optimizer"),
        _swap_in_older_weights,
    ],
)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(cli, copy, finished, damage):
    damage(copy / "checkpoints/6")
    printed = cli(*as_arguments(micro(changes=EVERY_TWO)), "--workdir", copy)
    assert "the checkpoint is damaged" in printed
    assert "from step 4" in printed
    assert (copy / "damaged/checkpoints-6-0").is_dir()
    assert_trees_close(saved(copy), saved(finished))
    assert len((copy / "metrics.jsonl").read_text().splitlines()) == 7


def test_a_newer_checkpoint_format_is_refused_and_not_set_aside(copy):
    (path := copy / "checkpoints/6/manifest/metadata").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="format version 2"):
        train(micro(changes=EVERY_TWO), copy)
    assert path.exists()


def test_bad_steps_are_reported_by_name_and_many_stop_the_run(cli, tmp_path, monkeypatch):
    intercept_batches(monkeypatch, lambda step, batch: poisoned(batch) if step == 1 or step > 4 else batch)
    settings = micro(changes=EVERY_TWO | {"num_steps": 50, "max_skipped_steps": 9})
    printed = cli(*as_arguments(settings), "--workdir", tmp_path, status=2)
    plan = depthjax.training.cost.plan_for(settings, 4)
    names = ", ".join(plan.parts[0].training[index].name for index in plan.sampler().indices(0))
    assert f"step 1 was skipped, as its loss or gradient is not finite. Its examples: {names}" in printed
    assert "stopped at step 13: 9 steps in a row" in printed
    assert checkpoints.steps(files.location(tmp_path / "checkpoints")) == [2, 4]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(saved(tmp_path)))


def test_nothing_compiles_after_the_first_step_and_validation(tmp_path, monkeypatch, caplog):
    compiled = {}
    count = lambda: sum("Compiling" in record.getMessage() for record in caplog.records)
    before_each_step(monkeypatch, lambda step: compiled.update({step: count()}))
    for parallel in ("pmap", "jit"):
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            settings = {"validation.every": 3, "num_steps": 9, "parallel": parallel, "pipeline": "tfds"}
            train(micro(changes=EVERY_TWO | settings), tmp_path / parallel)
        assert compiled[1] < compiled[2] == compiled[3] <= compiled[4] == count()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config.optimizer.learning_rat=1"], "did you mean 'optimizer.learning_rate'"),
        (["--config.hidden", "8"], "did you mean 'model.hidden'"),
        (["--config.batch_size=6"], "does not divide among 4 devices"),
        (["--config.batch_size=four"], "batch_size should be of type int"),
        (["--config.num_steps=0"], "should be above zero"),
        (["--config.data.image_size=64"], "should be (height, width)"),
        (["--config.parallel=mpi"], "choose from pmap, jit"),
        (["--config.model.hidden=0"], "model.hidden is 0"),
        (["--config.model.features=None"], "model.features is None"),
        (["--config.data.max_depth=1e999"], "data.max_depth is inf"),
        (["--config.model.hidden=0", "--config.model=V2Depth"], "model.hidden is 0"),
        (["--config.backbone_weights=absent.safetensors", "--dry-run"], "absent.safetensors: cannot read"),
        (["--config.ablation=nothing"], "choose from idp"),
        (["--config.data.split=test"], "never uses held-out frames"),
        (["--config.data.truth_type=raw"], "has no truth type 'raw'"),
        (["--config.validation.protocol=nyu_eigen"], "nyu_eigen needs 640x480"),
        (["--config.init_from=absent"], "absent: does not exist"),
        (["--config.backbone_weights=absent.safetensors"], "absent.safetensors: cannot read"),
        (["--data", "folder:absent"], "absent: no such directory"),
        (["--data", "some/folder"], "should be DATASET:SOURCE"),
        (["--data", "synthetic:size=big"], "nor settings like"),
    ],
)
def test_mistakes_surface_before_anything_compiles(cli, tmp_path, caplog, arguments, message):
    with jax.log_compiles():
        assert message in cli("train", "--config", "v2depth_demo", "--workdir", tmp_path, *arguments, status=2)
    assert "Compiling" not in caplog.text


def test_config_files_reject_unknown_keys(cli, tmp_path):
    with pytest.raises(AttributeError, match="batch_size"):
        config.load("v2depth_tiny").batchsize = 8
    (path := tmp_path / "own.py").write_text(
        "from depthjax import config\ndef get_config():\n"
        "    c = config.load('default').unlock()\n    c.sead = 1\n    return c"
    )
    assert "did you mean 'seed'" in cli("train", "--config", path, "--workdir", tmp_path, status=2)


def test_running_out_of_memory_names_the_switches():
    with pytest.raises(InputError, match=r"accumulate.*remat"), loop.memory_advice():
        jax.jit(lambda x: jax.numpy.cumsum(x + jax.numpy.zeros((2**23, 2**23)), 0))(1.0).block_until_ready()


def test_an_idle_gpu_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime.log, "warning", (warnings := []).append)
    runtime.report_idle_gpu(tmp_path)
    (tmp_path / "nvidia0").touch()
    runtime.report_idle_gpu(tmp_path)
    assert len(warnings) == 1


def test_a_dry_run_prints_the_cost_and_writes_nothing(cli, finished, tmp_path):
    printed = cli(*as_arguments(micro()), "--workdir", tmp_path / "w", "--dry-run")
    assert f" {sum(leaf.size for leaf in jax.tree.leaves(saved(finished)['variables']['params']))}\n" in printed
    assert not (tmp_path / "w").exists()
    small, large = (depthjax.training.dry_run(micro(changes={"batch_size": size})) for size in (4, 16))
    assert large.flops == pytest.approx(4 * small.flops, rel=0.15)
    assert large.memory_bytes > 2 * small.memory_bytes


def test_fine_tuning_starts_from_a_run_or_a_file_and_keeps_its_units(cli, runs, model, tmp_path):
    cli("export", "--model", runs("V2Depth"), "--format", "safetensors", "--out", tmp_path / "m.safetensors")
    for index, source in enumerate((runs("V2Depth"), tmp_path / "m.safetensors")):
        settings = micro("V2Depth", {"init_from": str(source), "data.image_size": (40, 120)})
        plan = depthjax.training.cost.plan_for(settings, 4)
        state = depthjax.training.startup.starting_state(plan, files.location(tmp_path / str(index)))
        assert_trees_close(state.variables, jax.device_get(model.variables))
        assert plan.module().canonical_focal == model.module.canonical_focal != plan.description.focal_px
    other = micro("V2Depth", {"init_from": str(runs("V2Depth")), "model.hidden": 16, "model.depth_range": (1.0, 9.0)})
    for mode in ([], ["--dry-run"]):
        printed = cli(*as_arguments(other), "--workdir", tmp_path / "w", *mode, status=2)
        assert "holds another architecture" in printed
        assert "give --config.model.depth_range=None" in printed
    assert "there is no best" in cli(
        "predict", "--model", tmp_path / "m.safetensors", "--best", "a.png", "--out", tmp_path, status=2
    )


def test_fine_tuning_widens_the_depth_range_only_where_the_data_passes_it(runs):
    def settled(changes):
        settings = micro("PMPNet", {"init_from": str(runs("PMPNet")), **changes})
        return depthjax.training.cost.plan_for(settings, 4).description

    earlier = depthjax.load(runs("PMPNet")).module
    assert settled({}).model["depth_range"] == earlier.depth_range
    smaller = settled({"data.image_size": (16, 48)})
    near, far = smaller.model["depth_range"]
    assert near == earlier.depth_range[0]
    metres = smaller.focal_px / earlier.canonical_focal
    assert far * metres > smaller.depth_range[1] > earlier.depth_range[1] * metres


def test_truth_of_unknown_scale_sets_no_range_that_should_be_in_metres(tmp_path):
    def described(source, **changes):
        settings = micro("PMPNet", {"data.sources": (source,), "data.validation": False, **changes})
        return depthjax.training.cost.plan_for(settings, 4).description

    source = write_folder(tmp_path / "d", 2, splits=("train",), scale=1, metric=False)
    relative, stereo = described(source), {"loss.photometric": 1.0}
    assert relative.depth_range[0] > 256
    assert described(source, **stereo).model == described(source, **stereo, **{"data.truth_type": "none"}).model
    (tmp_path / "m.safetensors").write_bytes(weights.to_safetensors(relative, {"params": {"a": np.ones(1)}}))
    tuned = described(SCENES, init_from=str(tmp_path / "m.safetensors"))
    assert tuned.model["depth_range"] == pytest.approx(described(SCENES).model["depth_range"])

    # One metric frame, which a sample of all would pass over.
    for kind, index in itertools.product(("left", "depth"), range(2, 70)):
        shutil.copy(tmp_path / f"d/train/{kind}/f00.png", tmp_path / f"d/train/{kind}/f{index:02d}.png")
    table = tmp_path / "d/train/cameras.csv"
    header, row = table.read_text().split()
    table.write_text(f"{header}\n{row}\n{row.replace('*', 'f01').replace(',1,False', ',256,True')}\n")
    truth = depthjax.images.read_depth(tmp_path / "d/train/depth/f01.png", 256)
    assert described(source).depth_range == pytest.approx(np.quantile(truth[truth > 0], (0.001, 0.999)), rel=0.02)


def test_fine_tuning_adds_or_drops_the_uncertainty(runs, tmp_path):
    def start(source, changes):
        settings = micro("PMPNet", {"init_from": str(source), "model.uncertainty": True, **changes})
        plan = depthjax.training.cost.plan_for(settings, 4)
        variables = depthjax.training.startup.starting_state(plan, files.location(tmp_path / "w")).variables
        (tmp_path / "m.safetensors").write_bytes(weights.to_safetensors(plan.description, variables))
        return variables

    plain, with_head = saved(runs("PMPNet"))["variables"], start(runs("PMPNet"), {})
    assert_trees_close(start(tmp_path / "m.safetensors", {"seed": 1}), with_head)
    assert any(leaf.any() for leaf in jax.tree.leaves(with_head["params"].pop("error_head")))
    assert_trees_close(with_head, plain)
    assert_trees_close(start(tmp_path / "m.safetensors", {"data.truth_type": "none", "loss.photometric": 1.0}), plain)


def test_a_run_keeps_the_rule_by_which_it_held_frames_out(tmp_path, monkeypatch):
    source = write_folder(tmp_path / "d", 10, splits=("train",))
    table = tmp_path / "d/train/cameras.csv"
    header, row = table.read_text().split()
    table.write_text(f"{header},scene\n{row},\n{row.replace('*', 'f00')},park\n")
    settings = lambda steps: micro(changes={"data.sources": (source,), "num_steps": steps})
    load = lambda run: depthjax.load(run, model_class=SMALL_NET)
    held = lambda run: [case.name for case in evaluation_plan(load(run), source, split="validation").cases]
    with monkeypatch.context() as patch:
        patch.setattr(depthjax.training.startup, "HOLD_OUT_RULE", 1)
        train(settings(1), tmp_path / "old")
    stored = files.read_json(tmp_path / "old/run.json")
    del stored["hold_out_rule"]
    files.write_json(tmp_path / "old/run.json", stored)
    for run, frame in (("old", "f09"), ("new", "f00")):
        assert train(settings(2), tmp_path / run) == 2
        assert held(tmp_path / run) == [frame]


def test_a_resumed_run_keeps_the_record_of_where_it_started(cli, copy):
    settings = micro(changes=EVERY_TWO | {"num_steps": 7, "init_from": "other"})
    assert "to start from other, use a new --workdir" in cli(*as_arguments(settings), "--workdir", copy)
    stored = json.loads((copy / "run.json").read_text())["config"]
    assert (stored["init_from"], stored["num_steps"]) == ("", 7)


def test_only_metric_truth_makes_a_metric_model(cli, tmp_path):
    relative = write_folder(tmp_path / "d", 10, metric=False)
    train(micro(changes={"data.sources": (relative,)}), tmp_path / "w")
    printed = cli(
        "predict",
        "--model",
        tmp_path / "w",
        "--model-class",
        SMALL_NET,
        tmp_path / "d/test/left",
        "--out",
        tmp_path / "o",
    )
    assert "units: relative" in printed
    assert "metre" not in printed + (tmp_path / "o/f00.json").read_text()
    train(
        micro(changes={"data.sources": (relative, "synthetic:train=9,size=40x64"), "data.weights": (1, 2)}),
        tmp_path / "m",
    )
    assert depthjax.load(tmp_path / "m", model_class=SMALL_NET).metric


def test_a_users_own_module_trains_and_evaluates_through_a_config(cli, tmp_path):
    small = "--config.num_steps=60", "--config.data.image_size=(32,96)", "--config.log_every=10", "--data", SCENES
    cli("train", "--config", ROOT / "examples/small_net_config.py", "--workdir", tmp_path, *small)
    assert logged(tmp_path, "loss")[60] < 0.6 * logged(tmp_path, "loss")[10]
    command = "eval", "--model", tmp_path, "--data", SCENES, "--protocol", "plain"
    assert "never imports code" in cli(*command, status=2)
    assert "4 scored" in cli(*command, "--model-class", SMALL_NET)


class Unusual(nn.Module):
    features: tuple[int, ...] = (4, 2)
    extra: list[int] = dataclasses.field(default_factory=lambda: [3])
    levels: dict = dataclasses.field(default_factory=lambda: {"base": [10]})
    gains: np.ndarray = dataclasses.field(default_factory=lambda: np.ones(3))
    activation: Callable = nn.relu
    param_dtype: Any = jnp.float32
    returns: str = "output"
    cap: float = np.inf

    @nn.compact
    def __call__(self, image, camera, view=None, *, train=False):
        for width in (*self.features, *self.extra):
            image = self.activation(nn.Dense(width, param_dtype=self.param_dtype)(image))
        depth = self.levels["base"][0] + image @ self.gains / 3
        term = depthjax.losses.masked_mean(depth * 0 + 77, depth > 0, weight=0.0)
        right = DepthOutput(depth, losses={"depth": term})
        return {"output": right, "array": depth, "channel": DepthOutput(depth[..., None])}[self.returns]


def test_a_users_module_may_have_any_fields_and_a_wrong_output_is_explained(tmp_path):
    def settings(returns):
        changes = {
            "model": f"{__name__}:Unusual",
            "model.returns": returns,
            "model.cap": 80.0,
            "num_steps": np.int64(1),
        }
        return config.update(micro(), changes)

    for returns, message in (("array", "should return a depthjax"), ("channel", r"has shape \(1, 32, 96, 1\)")):
        with pytest.raises(InputError, match=message):
            train(settings(returns), tmp_path)
    train(settings("output"), tmp_path)
    assert logged(tmp_path, "depth")[1] < 3 < logged(tmp_path, "model/depth")[1] == 77
    model = depthjax.load(tmp_path, model_class=Unusual)
    assert (model.module.extra, model.module.activation, model.module.cap) == ((3,), nn.relu, 80)
    given = registry.build(Unusual, {"gains": [1.0, 2.0, 3.0]}, dtype=jnp.float32)
    np.testing.assert_array_equal(2 * given.gains, [2, 4, 6])
    # Its dict and its array cannot be hashed.
    higher = dataclasses.replace(model, module=model.module.clone(levels={"base": [30]}))
    image, camera = scene().image, scene().camera
    np.testing.assert_allclose(higher.predict(image, 60.0) - model.predict(image, 60.0), 20, rtol=1e-5)
    np.testing.assert_allclose(higher.predict_on_device(image[None], 60.0)[0], higher.predict(image, 60.0), rtol=1e-5)
    assert depthjax.inference.internals.extras(model, image, camera) == {}
    assert serving.network(model.module) is serving.network(model.module)


def test_the_temporal_model_evaluates_but_does_not_predict(temporal, tmp_path):
    model = depthjax.load(temporal)
    flipping = dataclasses.replace(depthjax.evaluation.PROTOCOLS["plain"], flip="depth")
    assert len(depthjax.evaluation.evaluate(model, SCENES, flipping).frames) == 4
    with pytest.raises(InputError, match="needs the next video frame"):
        model.predict(np.zeros((32, 96, 3), np.uint8))
    with pytest.raises(InputError, match="needs the next video frame"):
        depthjax.inference.export(model, "stablehlo", tmp_path / "file")
    assert depthjax.inference.export(model, "safetensors", tmp_path / "file") == 0
    assert_trees_close(depthjax.load(tmp_path / "file").variables, model.variables)
    with pytest.raises(InputError, match="the data has none"):
        train(micro("V2Depth", {"ablation": "tnf", "data.sources": (write_folder(tmp_path / "d"),)}), tmp_path / "x")


def test_the_demo_scores_against_the_baseline_and_draws(cli, tmp_path):
    printed = cli("demo", "--workdir", tmp_path, *as_arguments(micro("V2Depth", {"num_steps": 20}))[3:])
    assert "4 scored" in printed
    assert "each row's median depth gives 0." in printed
    assert depthjax.images.read_image(tmp_path / "demo.png").shape[1] == 3 * 192 + 4
