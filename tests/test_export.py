"""Exports, and everything that a release has stored."""

import dataclasses
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import depthjax
from depthjax import InputError
from depthjax.inference import exporting
from tests.helpers import SCENES, scene, truncate

MODELS = ("V2Depth", "PMPNet")
IMAGES, FOCALS = np.stack([scene(i, source="synthetic:size=50x130").image for i in range(3)]), np.float32([70, 80, 200])


@pytest.mark.parametrize("name", MODELS)
def test_safetensors_loads_as_the_same_model_and_names_no_path(cli, runs, tmp_path, name):
    cli("export", "--model", runs(name), "--format", "safetensors", "--out", path := tmp_path / "m.safetensors")
    assert_array_equal(depthjax.load(path).predict(IMAGES[0]), depthjax.load(runs(name)).predict(IMAGES[0]))
    assert b"synthetic" not in path.read_bytes()
    assert "names a directory" in cli(
        "export", "--model", path, "--format", "safetensors", "--out", f"{path}2/", status=2
    )
    assert "belongs to the model" in cli("export", "--model", path, "--format", "stablehlo", "--out", path, status=2)


@pytest.mark.parametrize("name", MODELS)
def test_stablehlo_runs_without_depthjax_on_any_batch(cli, runs, tmp_path, name):
    cli("export", "--model", runs(name), "--format", "stablehlo", "--out", tmp_path / "m", "--size", "50x130")
    np.savez(tmp_path / "in.npz", IMAGES, FOCALS)
    program = (
        "import sys; sys.modules['depthjax'] = sys.modules['flax'] = None; import jax, numpy as np\n"
        "model = jax.export.deserialize(bytearray(open('m', 'rb').read()))\n"
        "assert model.platforms == ('cpu', 'cuda', 'tpu')\n"
        "np.save('out.npy', model.call(*np.load('in.npz').values()))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_allclose(np.load(tmp_path / "out.npy"), depthjax.load(runs(name)).predict(IMAGES, FOCALS), rtol=1e-4)


def test_an_export_that_differs_is_not_written(model, tmp_path, monkeypatch):
    skewed = lambda *inputs: jax.jit(model.function)(model.variables, *inputs) * 1.002
    monkeypatch.setitem(exporting._EXPORTERS, "stablehlo", lambda *_: (b"x", skewed))
    with pytest.raises(InputError, match=r"differs from the model by 0\.002"):
        exporting.export(model, "stablehlo", tmp_path / "m")
    assert not (tmp_path / "m").exists()


def test_loading_names_bad_files_and_never_imports_what_they_name(model, tmp_path):
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    naming_code = dataclasses.replace(model.description, model={"name": f"{tmp_path / 'code.py'}:X"}).to_json()
    path = tmp_path / "m.safetensors"
    cases = (
        (naming_code, "never imports"),
        ({"format_version": 9}, "format version 9"),
        ([], "not a description"),
        (None, "not one from"),
    )
    for stored, cause in cases:
        safetensors.numpy.save_file(
            {"x": np.zeros(99)}, path, None if stored is None else {"depthjax": json.dumps(stored)}
        )
        with pytest.raises(InputError, match=rf"m\.safetensors: .*{cause}"):
            depthjax.load(path)
    assert not (tmp_path / "ran").exists()
    for source, cause in ((truncate(path), "readable safetensors"), (tmp_path, "not a training run")):
        with pytest.raises(InputError, match=cause):
            depthjax.load(source)


def test_no_output_replaces_a_part_of_a_run(cli, runs, tmp_path):
    run = shutil.copytree(runs("V2Depth"), tmp_path / "run")
    with pytest.raises(InputError, match="checkpoints: is part of a run; name the run itself"):
        depthjax.load(run / "checkpoints")
    export = "export", "--model", run, "--format", "safetensors", "--out"
    scoring = "--data", SCENES, "--protocol", "plain", "--json"
    for command in (export, ("eval", "--model", run, *scoring), ("eval", "--predictions", tmp_path, *scoring)):
        for entry in ("run.json", "checkpoints/20/manifest/metadata"):
            assert "belongs to the model" in cli(*command, run / entry, status=2)
    cli(*export, run / "model.safetensors")
