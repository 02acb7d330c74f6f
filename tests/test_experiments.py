import json

import pytest

import depthjax
from experiments import ablation
from tests.helpers import SCENES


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
