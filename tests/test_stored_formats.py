"""What format version 1 stored must always open, and mean the same. Never regenerate these files."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import depthjax
from depthjax.data import load_example, open_dataset
from tests.helpers import FIXTURES, logged

V1 = FIXTURES / "v1"
EXPECTED = dict(np.load(V1 / "expected.npz"))


@pytest.mark.parametrize(
    ("source", "key"), [("run", "V2Depth"), ("V2Depth.safetensors", "V2Depth"), ("PMPNet.safetensors", "PMPNet")]
)
def test_stored_models_predict_what_they_did(source, key):
    assert_allclose(depthjax.load(V1 / source).predict(EXPECTED["image"], 60), EXPECTED[key], rtol=1e-4)


def test_a_prepared_dataset_opens_whole():
    dataset = open_dataset(f"synthetic:{V1 / 'prepared'}")
    assert [len(dataset.split(name).frames) for name in ("train", "test")] == [4, 1]
    example = load_example(dataset.split("test").frames[0], "depth", "right")
    assert_array_equal(example.image, EXPECTED["image"])
    assert_array_equal(example.depth, EXPECTED["depth"])
    assert_array_equal(example.view.image, EXPECTED["right"])
    assert (example.camera, example.view.pose.baseline) == (pytest.approx((55.68, 55.68, 47.5, 15.5)), 1.5)


def test_a_stored_run_continues_with_its_optimiser(tmp_path):
    shutil.copytree(V1 / "run", tmp_path / "run")
    stored = depthjax.config.flatten(depthjax.load(V1 / "run").description.config)
    settings = depthjax.config.derive("default", {"model": stored.pop("model.name"), **stored})
    depthjax.config.update(settings, {"num_steps": 22, "data.sources": (f"synthetic:{V1 / 'prepared'}",)})
    depthjax.training.train(settings, tmp_path / "run")
    assert_allclose([logged(tmp_path / "run", "loss")[step] for step in (21, 22)], EXPECTED["next_losses"], rtol=1e-3)
