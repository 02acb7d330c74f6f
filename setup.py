"""Packaging. The configs live beside the package, and ship inside it."""

import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

setup(
    name="depthjax",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "depthjax/__init__.py").read_text())[0],
    description="Metric depth from one image, in JAX",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11,<3.14",
    packages=[*find_packages(include=["depthjax*"]), "depthjax.configs"],
    package_dir={"depthjax": "depthjax", "depthjax.configs": "configs"},
    package_data={"depthjax": ["py.typed"]},
    entry_points={"console_scripts": ["depthjax = depthjax.cli:main"]},
    install_requires=[
        "absl-py",
        "array-record>=0.8",
        "av>=17.1",
        "clu>=0.0.12",
        "etils[epath]>=1.13",
        "filelock>=3.13",
        "flax>=0.12.8",
        "google-crc32c>=1.6",
        "h5py>=3.11",
        "huggingface-hub>=0.30",
        "importlib-resources",  # tensorflow-datasets imports it without declaring it.
        "flatbuffers",  # jax.export serialises with it.
        "jax>=0.10.2",
        "matplotlib>=3.8",
        "ml-collections>=1.1",
        "ml-dtypes<0.7; python_version < '3.12'",  # 0.7 takes seconds to import with Python 3.11's last NumPy.
        "numpy>=2,<2.6",  # TensorFlow 2.22 does not import with NumPy 2.6.
        "optax>=0.2.9",
        "orbax-checkpoint>=0.11.36",
        "pillow>=11",
        "safetensors>=0.5",
        "scipy>=1.13",
        "tensorboard>=2.22",  # clu's writers import it without declaring it.
        "tensorflow-cpu>=2.22; platform_machine == 'x86_64'",
        "tensorflow>=2.22; platform_machine != 'x86_64'",  # There is no tensorflow-cpu for Arm.
        "tensorflow-datasets>=4.9.10",  # The first that does not look for datasets on Google Cloud Storage.
        "tqdm>=4.66",
    ],
    extras_require={
        "cuda": ["jax[cuda12]"],
        "tpu": ["jax[tpu]"],
        # jax2onnx caps Orbax, and needs flax.nnx, which does not import with JAX 0.12.2.
        "onnx": ["jax2onnx>=0.20", "onnxruntime", "jax<=0.12.1"],
        "benchmark": ["torch", "torchvision", "transformers"],
        "dev": ["import-linter", "mypy~=2.5.0", "pytest", "pytest-xdist>=3.8", "ruff~=0.17.8"],
    },
)
