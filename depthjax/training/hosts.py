"""Agreement between hosts. The first does all reading and writing in the work directory, and tells the others."""

import collections
import contextlib
import ipaddress
import json
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from depthjax.errors import MISTAKES, InputError

log = logging.getLogger(__name__)
T = TypeVar("T")


def connect(coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None) -> None:
    """Joins a run of many hosts. Without arguments JAX finds them, as it can on Slurm and Cloud TPU."""
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    if any(given) and not all(given):
        raise InputError("--coordinator, --num-processes and --process-id go together")
    options: dict[str, Any] = {}
    if coordinator:
        options["cluster_detection_method"] = "deactivate"
        host, _, port = coordinator.rpartition(":")
        if not (host := host.strip("[]")) or not port.isdecimal() or not 0 < int(port) < 2**16:
            raise InputError(f"--coordinator is {coordinator!r}; it should be HOST:PORT")
        with contextlib.suppress(ValueError):  # JAX would listen on every interface, even for a run on one machine.
            if host == "localhost" or ipaddress.ip_address(host).is_loopback:
                options["coordinator_bind_address"] = coordinator
    log.info("waiting up to five minutes for the other hosts")
    # JAX waits in C++, where Python's handler of Ctrl-C never runs.
    if (on_interrupt := signal.getsignal(signal.SIGINT)) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        jax.distributed.initialize(coordinator, num_processes, process_id, **options)
    except ValueError as error:
        advice = "" if coordinator else " Start it with srun or on Cloud TPU, or give --coordinator."
        raise InputError(f"cannot join the other hosts: {error}{advice}") from error
    finally:
        signal.signal(signal.SIGINT, on_interrupt or signal.SIG_DFL)
    # JAX has just put its own handler in the place of Python's, and that only notes the signal.
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


@contextlib.contextmanager
def leaving_alone() -> Iterator[None]:
    """Ends the process on an exception that the other hosts do not share, so that they notice.

    At an ordinary exit JAX waits five minutes for them, while they wait for this host in an exchange.
    """
    try:
        yield
    except MISTAKES:
        raise
    except BaseException as error:
        if not (interrupted := isinstance(error, KeyboardInterrupt)):
            traceback.print_exc()
        sys.stdout.flush()
        os._exit(130 if interrupted else 1)


def require_equal_devices() -> None:
    """Every exchange between hosts needs that."""
    counts = collections.Counter(device.process_index for device in jax.devices())
    if len(set(counts.values())) > 1:
        found = ", ".join(str(counts[index]) for index in sorted(counts))
        raise InputError(f"the hosts have {found} devices; each needs the same number")


def is_first() -> bool:
    """Whether this is the host that writes."""
    return jax.process_index() == 0


def own_rows(batch_size: int) -> slice:
    """This host's part of a global batch."""
    size = batch_size // jax.process_count()
    return slice(jax.process_index() * size, (jax.process_index() + 1) * size)


def own_share(items: Sequence[Any]) -> Sequence[Any]:
    """This host's part of some work."""
    return items[jax.process_index() :: jax.process_count()]


def gather(value: Any) -> list[Any]:
    """Every host's `value`, which must be JSON, in host order."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = multihost_utils.process_allgather(np.int32(len(text))).max()
    padded = text.ljust(1 << int(longest).bit_length())  # Few lengths mean few compilations.
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))]


def together(function: Callable[[], Any]) -> list[Any]:
    """Gathers the results of `function`. A user's mistake on any host is raised on all, so that none hangs."""
    if jax.process_count() == 1:
        return [function()]
    try:
        outcome = {"value": function()}
    except MISTAKES as error:
        outcome = {"error": str(error)}
    outcomes = gather(outcome)
    if failed := [f"host {index}: {outcome['error']}" for index, outcome in enumerate(outcomes) if "error" in outcome]:
        raise InputError(failed[0])
    return [outcome["value"] for outcome in outcomes]


def on_each(function: Callable[[], T]) -> T:
    """Like `together`, but each host keeps its own result, which may be anything."""
    results: list[T] = []
    together(lambda: results.append(function()))
    return results[0]


def on_first(function: Callable[[], Any]) -> Any:
    """Runs `function` on the first host, and returns its JSON result on all."""
    return together(function if is_first() else lambda: None)[0]


def from_first(tree: Any) -> Any:
    """The first host's arrays. The others pass arrays of the same shapes."""
    return tree if jax.process_count() == 1 else jax.tree.map(np.asarray, multihost_utils.broadcast_one_to_all(tree))


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turns SIGTERM and the first Ctrl-C into an event, so that the run can save and end between steps."""
    requested = threading.Event()

    def request(number: int, _: object) -> None:
        requested.set()
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
