"""Flax modules as users write them, through training, resuming and export."""

import pickle
import re
import shutil

import flax.linen as nn
import jax.numpy as jnp
import pytest

import depthjax
from depthjax import InputError, config
from depthjax.inference import export, internal_pictures
from depthjax.models import DepthOutput, registry
from depthjax.training import train
from tests.helpers import SMALL_NET, assert_trees_close, micro, scene


class Idioms(nn.Module):
    scale: float = 1
    plain_loss: bool = False

    @nn.compact
    def __call__(self, image, camera, view=None, *, train=False):
        boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
        x = nn.Dense(4, kernel_init=boxed)(nn.WeightNorm(nn.Dense(4))(image))
        self.sow("statistics", "mean", x.mean())
        head = lambda name: self.scale * jnp.exp(nn.Dense(1, name=name)(x)[..., 0])
        earlier = (head("auxiliary"),) if train or self.is_initializing() else ()
        return DepthOutput(head("last"), earlier, {"l2": x.sum()} if self.plain_loss else {}, {"attention": x})


def idioms(changes):
    return config.update(micro(), {"model": f"{__name__}:Idioms", "data.validation": False, **changes})


def test_common_idioms_train_resume_and_export(tmp_path):
    for steps in (1, 2):
        assert train(idioms({"num_steps": steps, "model.scale": 0.5}), tmp_path / "run") == steps
    model = depthjax.load(tmp_path / "run", model_class=Idioms)
    assert export(model, "safetensors", tmp_path / "file") == 0
    assert_trees_close(depthjax.load(tmp_path / "file", model_class=Idioms).variables, model.variables)
    assert internal_pictures(model, scene().image) == {}


def test_a_loss_that_is_no_term_is_explained(tmp_path):
    with pytest.raises(InputError, match=r"loss 'l2' should come from depthjax\.losses\.masked_mean"):
        train(idioms({"model.plain_loss": True}), tmp_path)


def test_a_run_resumes_after_its_models_file_has_moved(tmp_path):
    source, _, name = SMALL_NET.rpartition(":")
    settings = micro(changes={"num_steps": 1, "data.validation": False})
    train(settings, tmp_path / "run")
    settings.model.name = f"{shutil.copy(source, tmp_path)}:{name}"
    assert train(settings, tmp_path / "run") == 1


def test_an_edited_file_is_read_again_and_an_unchanged_one_is_not(tmp_path):
    path, classes = tmp_path / "net.py", []
    for width in (1, 2):  # Within a second, and of one size.
        path.write_text(f"import flax.linen as nn\nclass Net(nn.Module):\n    width: int = {width}\n")
        classes.append(registry.model_class(f"{path}:Net"))
    assert [cls().width for cls in pickle.loads(pickle.dumps(classes))] == [1, 2]
    assert registry.model_class(f"{path}:Net") is classes[1]


class Plain(nn.Module):
    width: int
    refinements: int = 1

    @nn.compact
    def __call__(self, image, camera, view=None, *, train=False):
        return DepthOutput(self.refinements * jnp.exp(nn.Dense(self.width)(image).mean(-1)))


class Renamed(Plain):
    pass


class Wider(Plain):
    @nn.compact
    def __call__(self, image, camera, view=None, *, train=False):
        return DepthOutput(nn.Dense(self.width + 1)(image)[..., 0])


class Demanding(nn.Module):
    width: int
    height: int
    refinements: int = 1


def test_an_unset_field_and_the_wrong_class_are_explained(tmp_path, caplog):
    changes = {"model": f"{__name__}:Plain", "num_steps": 1, "model.refinements": 3}
    with pytest.raises(InputError, match=r"Plain fails without --config\.model\.width"):
        train(idioms(changes), tmp_path)
    train(idioms(changes | {"model.width": 2}), tmp_path)
    assert depthjax.load(tmp_path, model_class=Plain).module.refinements == 3
    assert "was trained as" not in caplog.text
    assert export(depthjax.load(tmp_path, model_class=Renamed), "safetensors", tmp_path / "file") == 0
    assert caplog.text.count("Plain, and runs as Renamed") == 1
    for cls, cause in (
        (Wider, "do not fit Wider"),
        (Idioms, "has no setting"),
        (Demanding, "needs the setting 'height'"),
    ):
        with pytest.raises(InputError, match=f"{re.escape(str(tmp_path))}, which holds .*Plain: .*{cause}"):
            depthjax.load(tmp_path, model_class=cls)


class Rounding(nn.Module):
    dtype: object = jnp.float32

    @nn.compact
    def __call__(self, image, camera, view=None, *, train=False):
        return DepthOutput(jnp.exp(nn.Dense(1, dtype=self.dtype)(image)[..., 0]))


def test_depth_in_bfloat16_is_named_and_predicted_and_exported_in_float32(tmp_path, caplog):
    changes = {"model": f"{__name__}:Rounding", "dtype": "bfloat16", "num_steps": 1}
    train(idioms(changes), tmp_path / "run")
    assert "Rounding's depth is bfloat16" in caplog.text
    model = depthjax.load(tmp_path / "run", model_class=Rounding, dtype="bfloat16")
    assert model.predict_on_device(scene().image[None]).dtype == jnp.float32
    assert export(model, "safetensors", tmp_path / "file") == 0
