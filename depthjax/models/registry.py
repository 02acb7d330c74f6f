"""From a config's `model` section to a module."""

import dataclasses
import functools
import importlib
import json
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from depthjax.errors import InputError
from depthjax.models.pmpnet import PMPNet
from depthjax.models.v2depth import V2Depth

BUILT_IN: dict[str, type[nn.Module]] = {"V2Depth": V2Depth, "PMPNet": PMPNet}
SUPPLIED = ("name", "parent", "dtype", "axis_name")  # Fields that are not settings.
FROM_DATA = ("canonical_focal", "depth_range", "virtual_baseline")  # Measured on the training data when None.


def frozen(value: Any) -> Any:
    """Lists as tuples, and NumPy's values as Python's."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def is_plain(value: Any) -> bool:
    """Whether JSON can hold a setting, as a stored run must."""
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True


def _class_default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def default(field: dataclasses.Field[Any]) -> Any:
    """A field's default as a setting, or None if that leaves it to the class. A dict would become a section."""
    value = _class_default(field)
    value = float(value) if field.type in (float, "float") and type(value) is int else value
    return frozen(value) if is_plain(value) and not isinstance(value, dict) else None


@functools.cache
def _executed(path: Path, source: bytes) -> ModuleType:
    """Python's importer would take a `.pyc` for a file that was edited within the second."""
    module = ModuleType(f"depthjax_user_{path.stem}_{zlib.crc32(source):08x}")  # Pickle finds each version by name.
    module.__file__, sys.modules[module.__name__] = str(path), module
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _import_file(where: str) -> ModuleType:
    """The same module for as long as the file is unchanged, so that its compiled programs are kept."""
    path = Path(where).expanduser().resolve()
    return _executed(path, path.read_bytes())


def model_class(name: str) -> type[nn.Module]:
    """A built-in model, or a user's, which this imports. So never pass it a name that came from a weights file."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    where, _, attribute = name.rpartition(":")
    if not where:
        raise InputError(f"the model {name!r} is not {' or '.join(BUILT_IN)}; name your own as file.py:Class")
    try:
        module = _import_file(where) if where.endswith(".py") else importlib.import_module(where)
        found = getattr(module, attribute)
    except (ImportError, OSError, AttributeError) as error:
        raise InputError(f"cannot import the model {name!r}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise InputError(f"the model {name!r} is not a Flax linen module")
    return found


def without_directory(name: str) -> str:
    """What stays of a model's name when its file is moved."""
    return name.replace("\\", "/").rpartition("/")[2]


def _required(cls: type[nn.Module]) -> list[str]:
    fields = (field for field in dataclasses.fields(cls) if field.name not in SUPPLIED)
    return [field.name for field in fields if _class_default(field) is dataclasses.MISSING]


def unset(module: nn.Module) -> list[str]:
    """The fields without a default that are None, as a config leaves them until it is given a value."""
    return [name for name in _required(type(module)) if getattr(module, name) is None]


def build(cls: type[nn.Module], settings: Mapping[str, Any], *, dtype: Any, axis_name: str | None = None) -> nn.Module:
    """The module with these settings, and with the type and axis if it has fields for them."""
    fields = {field.name: field for field in dataclasses.fields(cls)}
    values = {key: frozen(value) for key, value in settings.items() if key not in SUPPLIED}
    if unknown := values.keys() - fields:
        raise InputError(f"{cls.__name__} has no setting {min(unknown)!r}")
    if absent := [key for key in _required(cls) if key not in values]:
        raise InputError(f"{cls.__name__} needs the setting {absent[0]!r}, which is not among the stored ones")
    for key in [key for key, value in values.items() if value is None and default(fields[key]) is None]:
        if _class_default(fields[key]) is not dataclasses.MISSING:
            del values[key]
    for key, value in values.items():
        if isinstance(_class_default(fields[key]), np.ndarray | jax.Array):  # JSON has no arrays.
            values[key] = np.asarray(value)
    return cls(
        **values, **{key: value for key, value in {"dtype": dtype, "axis_name": axis_name}.items() if key in fields}
    )


def second_view(module: nn.Module) -> str | None:
    """The second view that a model asks for."""
    return getattr(module, "second_view", None)
