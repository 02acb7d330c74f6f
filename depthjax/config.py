"""Loading and changing configs. A config is a Python file whose `get_config()` returns a `ConfigDict`."""

import ast
import dataclasses
import difflib
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict

from depthjax.errors import InputError, require_choice
from depthjax.models import V2Depth, registry
from depthjax.models.ablations import ABLATIONS

# The wheel has the configs inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).parent
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_MODEL = ("model", "model.name")


def names() -> list[str]:
    """The shipped configs."""
    return sorted(path.stem for path in _SHIPPED.glob("*.py"))


def load(name_or_file: str) -> ConfigDict:
    """A shipped config by name, or a user's own by its path. It rejects keys that it does not have."""
    path = _SHIPPED / f"{name_or_file}.py" if name_or_file in names() else Path(name_or_file).expanduser()
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"the config {name_or_file!r} is neither a .py file nor one of {', '.join(names())}")
    try:
        config = runpy.run_path(str(path))["get_config"]()
    except InputError:
        raise
    except Exception as error:  # The file is the user's program.
        raise InputError(f"{path}: get_config() failed with {type(error).__name__}: {error}") from error
    if not isinstance(config, ConfigDict):
        raise InputError(f"{path}: get_config() should return a ConfigDict, not {type(config).__name__}")
    return config.lock()


def model_config(name: str) -> ConfigDict:
    """The `model` section for "V2Depth", "PMPNet", or your own "package.module:Class" or "file.py:Class".

    It has every field of the module, so a stored run does not depend on later defaults. Those that the training data
    should decide are None, and so are those whose default a run cannot store.
    """
    cls = registry.model_class(name)
    not_for_training = (*registry.SUPPLIED, "refinements") if issubclass(cls, V2Depth) else registry.SUPPLIED
    fields = [field for field in dataclasses.fields(cls) if field.name not in not_for_training]
    values = {field.name: None if field.name in registry.FROM_DATA else registry.default(field) for field in fields}
    return ConfigDict({"name": name, **values})


def _model_first(changes: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return sorted(changes.items(), key=lambda change: change[0] not in _MODEL)


def flatten(config: Mapping[str, Any] | ConfigDict) -> dict[str, Any]:
    """The settings by dotted key, with sequences as tuples, as they are before a trip through JSON."""
    tree = config.to_dict() if isinstance(config, ConfigDict) else dict(config)
    return {key: registry.frozen(value) for key, value in traverse_util.flatten_dict(tree, sep=".").items()}


def require_key(key: str, known: Mapping[str, Any]) -> None:
    """Raises for an unknown setting, with the nearest name."""
    if key not in known:
        same_leaf = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
        nearest = same_leaf or difflib.get_close_matches(key, known, 1, 0.0)
        raise InputError(f"there is no setting {key!r}; did you mean {nearest[0]!r}?")


def update(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """Sets dotted keys in place, in order.

    Two keys stand for several settings: "model" replaces that section with `model_config`'s, before any other change,
    and "ablation" applies a row of the model's paper.
    """
    for key, value in _model_first(changes):
        if key in _MODEL:
            with config.unlocked():
                config.model = model_config(value).lock()
            continue
        if key == "ablation":
            rows = ABLATIONS.get(config.model.name, {})
            require_choice(f"the ablation of {config.model.name}", value, rows)
            update(config, {f"model.{name}": setting for name, setting in rows[value].items()})
            continue
        require_key(key, flatten(config))
        old, value = config[key], registry.frozen(value)
        value = float(value) if type(old) is float and type(value) is int else value
        if old is not None and type(value) is not type(old) and not (value is None and key.startswith("model.")):
            raise InputError(f"{key} should be of type {type(old).__name__}, like {old!r}, not {value!r}")
        config.update_from_flattened_dict({key: value})
    return config


def derive(base: str, changes: Mapping[str, Any]) -> ConfigDict:
    """The config `base` with `changes`."""
    return update(load(base), changes)


def update_from_text(config: ConfigDict, changes: Mapping[str, str]) -> ConfigDict:
    """`update` with values as they are typed on a command line."""
    for key, text in _model_first(changes):
        old = flatten(config).get(key, "")
        try:
            value = text if isinstance(old, str) else ast.literal_eval(text.capitalize() if text.isalpha() else text)
        except (ValueError, SyntaxError):
            value = text
        update(
            config, {key: (value,) if isinstance(old, tuple) and not isinstance(value, tuple | list | None) else value}
        )
    return config
