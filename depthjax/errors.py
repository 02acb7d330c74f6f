"""The one exception that means "the input is wrong", as opposed to a fault of the library."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence


class InputError(ValueError):
    """A mistake that the user can correct. The message names the file or setting, and the cause."""


MISTAKES = (InputError, OSError)  # These get one message, and no traceback.


@contextlib.contextmanager
def about(origin: object) -> Iterator[None]:
    """Names the file in errors from code that does not know it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error


def require_choice(setting: str, value: object, choices: Iterable[object]) -> None:
    """Raises unless `value` is one of `choices`."""
    choices = list(choices)
    if value not in choices:
        raise InputError(f"{setting} is {value!r}; choose from {', '.join(map(str, choices))}")


def abridge(names: Sequence[str], limit: int = 5) -> str:
    """The first few names and a count of the rest, for a message."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
