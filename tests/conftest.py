"""Four CPU devices, a private cache, and runs that several test files share."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

import pytest

if not os.environ.get("DEPTHJAX_TEST_GPU"):  # for test_gpu.py
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # These programs take longer to compile than to run.
    # Halves that again on JAX 0.10, the last for Python 3.11, and on 0.11. It changes nothing on 0.12.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true")
if "DEPTHJAX_CACHE" not in os.environ:
    os.environ["DEPTHJAX_CACHE"] = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, os.environ["DEPTHJAX_CACHE"], ignore_errors=True)
if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
    # With one of over 24 days, which is more than epoll takes, the hub's client fails whenever it is slow to connect.
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 24 * 3600))

import jax

import depthjax
from depthjax import runtime
from depthjax.cli import main
from tests import helpers

runtime.enable_compilation_cache()
_SLOWEST = ("test_processes.py", "test_training.py", "test_step.py", "test_models.py", "test_predict.py")


def pytest_collection_modifyitems(items):
    """Slow files go first, so that both workers finish together."""
    items.sort(key=lambda item: (*_SLOWEST, item.path.name).index(item.path.name))


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """On CPU every compiled kernel is a memory mapping, and the whole suite would pass Linux's limit on those."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def real_data():
    if not (path := os.environ.get("DEPTHJAX_TEST_DATA")):
        pytest.skip("DEPTHJAX_TEST_DATA is not set")
    return Path(path).resolve(strict=True)


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """The directory of a briefly trained run of a model, by its name. Tests must not change it."""
    root = tmp_path_factory.mktemp("runs")

    def run(model):
        if not (root / model).exists():
            settings = helpers.micro(model, {"num_steps": 20, "validation.every": 10, "tensorboard": True})
            depthjax.training.train(settings, root / model)
        return root / model

    return run


@pytest.fixture(scope="session")
def model(runs):
    return depthjax.load(runs("V2Depth"))


@pytest.fixture
def cli(capsys):
    """Runs a command, checks its exit status, and returns all that it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        returned = main([str(argument) for argument in arguments])
        printed = "".join(capsys.readouterr())
        assert returned == status, printed
        return printed

    return run


@pytest.fixture
def predict(cli, runs, tmp_path):
    return lambda *arguments, **options: cli(
        "predict", "--model", runs("V2Depth"), "--out", tmp_path / "o", *arguments, **options
    )
