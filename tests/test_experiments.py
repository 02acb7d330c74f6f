import dataclasses
import json
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import depthjax
from experiments import ablation, accuracy, horizon
from experiments.benchmark import calls, cases, programs, report, rounds, timing, worker
from tests.helpers import SCENES, micro, scene, write_folder


def test_a_study_reports_mean_and_spread_and_does_not_repeat_finished_runs(tmp_path, monkeypatch):
    arguments = [
        f"--workdir={tmp_path}",
        f"--out={tmp_path}",
        "--rows=PMPNet/baseline",
        "--steps=2",
        f"--data={SCENES}",
    ]
    ablation.main([*arguments, "--seeds=1"])
    trained, train = [], depthjax.training.train
    monkeypatch.setattr(
        depthjax.training, "train", lambda config, workdir: trained.append(config.seed) or train(config, workdir)
    )
    ablation.main([*arguments, "--seeds=2"])
    assert trained == [1]
    a, b = (run["abs_rel"] for run in json.loads((tmp_path / "ablation.json").read_text())["runs"]["PMPNet/baseline"])
    assert a != pytest.approx(b)
    assert f"| 2 | {(a + b) / 2:.4f} ± {abs(a - b) / 2**0.5:.4f} |" in (tmp_path / "ablation.md").read_text()
    assert depthjax.images.read_image(tmp_path / "ablation.png").std() > 0


@pytest.mark.parametrize("row", accuracy.ROWS)
def test_every_row_of_the_accuracy_table_is_a_valid_run_that_holds_out_frames_only_to_choose(row, tmp_path):
    source = write_folder(tmp_path, 10, splits=("train",))
    for option, held in (("--tiny", 0), ("--held-out", 1)):
        args = accuracy._parse(["--kitti", source.partition(":")[2], option])
        plan = depthjax.training.cost.plan_for(accuracy.cell_config(accuracy.Cell(row, "kitti", 0), args), 1)
        assert (len(plan.parts[0].training), len(plan.parts[0].validation)) == (10 - held, held)
        assert bool(plan.parts[0].training[0].truths) != row.endswith("stereo")


@pytest.mark.parametrize("finer", [1, 2])
def test_crops_expose_a_model_that_takes_depth_from_the_row_and_not_one_that_knows_the_horizon(finer):
    def ground(camera, size):
        below = np.arange(size[0])[:, None].repeat(size[1], 1) - camera.cy
        return np.where(below > 0.1 * size[0], 1.6 * camera.fy / np.maximum(below, 1), 70)

    example = scene(source="synthetic:test=1,size=200x300")
    truth = ground(example.camera.resized(finer, finer), (200 * finer, 300 * finer))
    example = dataclasses.replace(example, depth=np.where(truth < 12, truth, 0))

    def errors(believed):
        maps = lambda image, camera: (ground(believed(camera, len(image)), image.shape), None)
        return horizon.errors(types.SimpleNamespace(network_maps=maps), [example])

    assert max(errors(lambda camera, _: camera).values()) < 0.01
    by_row = errors(lambda camera, height: camera._replace(cy=(height - 1) / 2))
    assert {name for name, error in by_row.items() if error > 0.1} == {"low", "bottom", "top"}


def test_the_horizon_study_scores_the_frames_that_a_run_held_out_as_the_evaluator_does(tmp_path):
    depthjax.training.train(micro("PMPNet", {"num_steps": 1, "data.split": "train:10"}), tmp_path / "run")
    model = depthjax.load(tmp_path / "run")
    horizon.main([f"a={tmp_path / 'run'}", f"--data={SCENES}", f"--out={tmp_path}"])
    (run,) = json.loads((tmp_path / "horizon.json").read_text())["runs"]["a"]
    scored = depthjax.evaluation.evaluate(model, SCENES, "plain", split="validation")
    assert run["whole"] == pytest.approx(scored.metrics["abs_rel"])


def test_flops_count_products_convolutions_and_loops():
    def program(image, kernel, matrix):
        convolved = jax.lax.conv(image, kernel, (2, 2), "VALID")
        return convolved, jax.lax.scan(lambda x, _: (x @ matrix, None), matrix, length=3)[0]

    jaxpr = jax.make_jaxpr(program)(np.ones((2, 3, 9, 9)), np.ones((5, 3, 3, 3)), np.ones((4, 4))).jaxpr
    assert programs.product_flops(jaxpr) == 2 * (2 * 5 * 4 * 4 * 3 * 3 * 3 + 3 * 4**3)


def turns(*times_ms):
    return timing.summary([{"times_ms": [ms], "median_ms": ms} for ms in times_ms])


@pytest.mark.parametrize("accelerator", [False, True])
def test_a_ratio_is_taken_round_by_round_and_is_met_only_if_every_round_meets_it(accelerator):
    targets = report.targets(accelerator=accelerator)
    assert {case for target in targets for case in target.cases} <= set(cases.every_case())
    ours, peer = map(str, targets[0].cases)
    for times, verdict in (
        ((5, 10, 12), "| 2.4 (2.4 to 3) | met |"),
        ((8, 16, 30), "| 1.5 (1.2 to 1.5) | missed |"),
        ((4, 16, 9), "| 3 (1.5 to 4) | unclear |"),
    ):
        lines = report.markdown({ours: turns(*times), peer: turns(12, 24, 36)}, accelerator=accelerator).splitlines()
        assert lines[2].endswith(verdict)
        assert "unmeasured" in lines[3]
        assert lines[-1].split("|")[3] == verdict.split("|")[1]


@pytest.mark.parametrize("accelerator", [False, True])
def test_the_cases_of_every_ratio_of_speeds_are_timed_together_even_after_resuming(accelerator):
    ratios = [target.cases for target in report.targets(accelerator=accelerator) if "memory" not in target.label]
    for compared in ratios:
        *earlier, last = compared
        assert [set(group) for group in cases.groups_to_run([last], set(map(str, earlier)))] == [set(compared)]
        assert cases.groups_to_run(list(compared), set(map(str, compared))) == []


def test_compared_cases_take_turns_and_one_that_fails_loses_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "new_process", lambda: ThreadPoolExecutor(1))
    group, order, own = [cases.Case("forward", name, (1, 1), 1) for name in "abc"], [], threading.local()

    def prepare(case, *_, shared):
        own.name = case.subject
        return {"shared": shared}

    def turn():
        order.append(own.name)
        if len(order) == 5:
            raise MemoryError
        return {"times_ms": [len(order)], "median_ms": len(order)}

    monkeypatch.setattr(worker, "prepare", prepare)
    monkeypatch.setattr(worker, "turn", turn)
    monkeypatch.setattr(rounds, "_PATIENCE_S", 0)
    a, b, c = next(rounds.measure([group], cases.Limits(0.0, 1.0, tmp_path), None)).values()
    assert "".join(order) == "abcabcac"
    assert a["shared"]
    assert (a["q1_ms"], a["median_ms"], a["q3_ms"]) == (2.5, 4, 5.5)
    assert b == {"error": "MemoryError()"}
    assert [turn["median_ms"] for turn in c["turns"]] == [3, 6, 8]


def test_cases_that_are_compiled_together_are_timed_only_after_all_and_never_include_the_first_step(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(rounds, "new_process", lambda: ThreadPoolExecutor(1))
    groups = [[cases.PEAK], [cases.FIRST_STEP], [cases.model_case("train", "v2depth_kitti", 4)]]
    assert cases.loads(groups, together=False) == [[group] for group in groups]
    joined, alone = cases.loads(groups, together=True)
    assert (joined, alone) == (groups[::2], [groups[1]])
    both, prepared = threading.Barrier(2, timeout=60), []

    def prepare(case, *_, shared):
        both.wait()
        prepared.append(shared)
        return {"compile_s": 30.0, "gflop": 1.0}

    monkeypatch.setattr(worker, "prepare", prepare)
    monkeypatch.setattr(worker, "turn", lambda: {"times_ms": [sum(prepared)]})
    first, second = rounds.measure(joined, cases.Limits(0.0, 1.0, tmp_path), None)
    assert [result["median_ms"] for result in (first | second).values()] == [2, 2]
    assert report.markdown(first | second, accelerator=True).count("| under 30 |") == 2


def test_a_case_is_timed_in_its_own_process_unless_it_is_too_large(tmp_path):
    small, large = (cases.Case("forward", "deform_conv2d", size, 1) for size in ((3, 4), (30, 40)))
    timed, untimed = next(rounds.measure([[small, large]], cases.Limits(0.0, 0.1, tmp_path), None)).values()
    assert timed["gflop"] == 2 * 3 * 4 * 9 * 128 * 128 / 1e9
    assert timed["calls"] == len(timed["turns"]) >= 3
    assert untimed.keys() == {"gflop", "trace_s", "compile_s", "program_mib"}


@pytest.mark.parametrize("task", ["predict", "train"])
def test_a_model_is_timed_through_the_functions_that_users_run(task, tmp_path):
    (path := tmp_path / "micro.py").write_text("from tests.helpers import micro as get_config")
    ready = programs.prepare(cases.Case(task, str(path), (32, 96), 1), cases.Limits(0.0, 1.0, tmp_path))
    assert ready.figures["gflop"] > 0
    assert [len(ready.turn()["times_ms"]) for _ in range(2)] == [3, 3]


def test_the_hosts_share_of_a_prediction_is_timed(tmp_path):
    case = cases.Case("call", cases.NO_NETWORK, (40, 100), 1)
    assert len(calls.prepare(case, cases.Limits(0.0, 1.0, tmp_path), SCENES).turn()["times_ms"]) == 3
