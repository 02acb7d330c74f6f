"""ONNX export, which `make test-onnx` runs in an environment of its own."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import depthjax
from depthjax.inference import DepthModel, export
from depthjax.ops import attention
from tests.helpers import FIXTURES, scene
from tests.test_models import build, random_variables

pytest.importorskip("jax2onnx", reason="needs the onnx extra; see make test-onnx")


@pytest.mark.parametrize("name", ["V2Depth", "PMPNet"])
def test_onnx_runs_in_onnxruntime_on_any_batch(cli, tmp_path, name):
    import onnxruntime

    source = FIXTURES / "v1" / f"{name}.safetensors"
    cli("export", "--model", source, "--format", "onnx", "--size", "50x130", "--out", tmp_path / "m.onnx")
    images = np.stack([scene(index, source="synthetic:size=50x130").image for index in range(3)])
    focals = np.float32([70, 80, 200])
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for count in (1, 3):
        (depth,) = session.run(["depth"], {"image": images[:count], "focal_px": focals[:count]})
        assert_allclose(depth, depthjax.load(source).predict(images[:count], focals[:count]), rtol=1e-3)


def test_onnx_takes_dinov2_and_attention_that_is_too_large_to_store(tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "MOST_STORED", 8)
    monkeypatch.setattr(attention, "_BLOCK", 7)
    module = build("V2Depth", backbone="dinov2", shared_encoder=True, attention_stride=2, uncertainty=True, stages=1)
    description = depthjax.load(FIXTURES / "v1/V2Depth.safetensors").description
    assert export(DepthModel(module, random_variables(module), description), "onnx", tmp_path / "m.onnx") < 1e-4
