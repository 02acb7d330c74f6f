"""Keeping what was built for a module, such as its compiled functions."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, ParamSpec, TypeVar

import flax.linen as nn

P = ParamSpec("P")
R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class _Key:
    identity: Hashable
    module: nn.Module = dataclasses.field(compare=False)  # Kept alive, so that no other can take its `id`.

    @classmethod
    def of(cls, module: nn.Module) -> "_Key":
        try:
            hash(module)
        except TypeError:
            return cls(id(module), module)
        return cls(module, module)


def per_module(build: Callable[Concatenate[nn.Module, P], R]) -> Callable[Concatenate[nn.Module, P], R]:
    """`lru_cache` that also takes a module with a dict or an array among its fields. Such a one equals only itself."""

    @functools.lru_cache(16)
    def by_key(key: _Key, *arguments: Any, **options: Any) -> R:
        return build(key.module, *arguments, **options)

    @functools.wraps(build)
    def cached(module: nn.Module, /, *arguments: Any, **options: Any) -> R:
        return by_key(_Key.of(module), *arguments, **options)

    vars(cached)["cache_clear"] = by_key.cache_clear
    return cached
