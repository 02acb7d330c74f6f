"""Starting `depthjax` in other processes, and killing it."""

import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from depthjax import files, tuning
from depthjax.storage import checkpoints
from depthjax.storage.description import LATEST

_PRINT_PEAK = """
import atexit
from experiments.benchmark.timing import process_peak_mib
atexit.register(lambda: print(process_peak_mib()))
"""


def start(arguments: Sequence[object], devices: int | None = 1, prelude: str = "") -> subprocess.Popen[str]:
    """Runs the command after the Python in `prelude`, on `devices` CPU devices, or with None on the machine's own."""
    # A shell's background job ignores Ctrl-C, and its children inherit that.
    setup = "import signal, sys\nsignal.signal(signal.SIGINT, signal.default_int_handler)"
    program = f"{setup}\n{prelude}\nfrom depthjax.cli import main\nsys.exit(main())"
    environment = os.environ | ({"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)} if devices else {})
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def free_port() -> int:
    """One that nothing listens at on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start_hosts(
    arguments: Sequence[object], hosts: int, devices: int, last: Sequence[object] | None = None
) -> list[subprocess.Popen[str]]:
    """One training run over several processes on loopback. The `last` may have other arguments."""
    peers = ["--coordinator", f"127.0.0.1:{free_port()}", "--num-processes", hosts]
    commands = [*[arguments] * (hosts - 1), last or arguments]
    return [start([*command, *peers, "--process-id", index], devices) for index, command in enumerate(commands)]


def finish(process: subprocess.Popen[str], status: int = 0) -> str:
    """Waits, checks the exit status, and returns the output."""
    try:
        output = process.communicate(timeout=600)[0]
    finally:
        process.kill()
    if process.returncode != status:
        raise RuntimeError(f"exit status {process.returncode}, not {status}:\n{output}")
    return output


def measured(arguments: Sequence[object], devices: int | None = 1) -> dict[str, float]:
    """A command's seconds from start to exit, and its peak memory. It needs Linux, and shows a slow fallback."""
    began = time.perf_counter()
    output = finish(start(arguments, devices, _PRINT_PEAK))
    seconds = time.perf_counter() - began
    sys.stderr.writelines(line for line in output.splitlines(keepends=True) if tuning.FELL_BACK in line)
    return {"seconds": seconds, "peak_mib": float(output.split()[-1])}


def latest_step(workdir: Path) -> int:
    """The last step with a whole checkpoint, or 0."""
    return max(checkpoints.steps(files.location(workdir) / LATEST), default=0)


def _unfinished_saves(workdir: Path) -> set[tuple[str, int]]:
    found = set()
    for path in workdir.glob("checkpoints/*.orbax-checkpoint-tmp"):
        try:
            found.add((path.name, path.stat().st_ctime_ns))
        except FileNotFoundError:
            continue
    return found


def kill_once(
    arguments: Sequence[object], workdir: Path, rng: random.Random, *, during_save: bool, within_s: float
) -> bool:
    """Starts a run and sends SIGKILL at a random moment, or into a save. Returns whether a save was cut short."""
    stale, before = _unfinished_saves(workdir), latest_step(workdir)
    process = start([*arguments, "--workdir", workdir])
    try:
        while process.poll() is None and latest_step(workdir) == before:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, within_s))
        while during_save and process.poll() is None and not _unfinished_saves(workdir) - stale:
            time.sleep(0.002)
    finally:
        process.kill()
    finish(process, -9)
    return bool(_unfinished_saves(workdir) - stale)
