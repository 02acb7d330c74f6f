"""The training loop. It never asks which model or dataset it holds."""

import collections
import contextlib
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from depthjax import files, runtime
from depthjax.data.batches import Batch
from depthjax.errors import MISTAKES, InputError
from depthjax.inference import DepthModel
from depthjax.threads import ordered_map
from depthjax.training import checks, hosts, startup, validation
from depthjax.training.logbook import Logbook
from depthjax.training.placement import placement
from depthjax.training.plan import Plan
from depthjax.training.state import State
from depthjax.training.step import Inputs, Outcome
from depthjax.training.workdir import Saver

log = logging.getLogger(__name__)
_IN_FLIGHT = 2  # Steps queued on the devices while the host reads an earlier one's outcome.


@contextlib.contextmanager
def memory_advice() -> Iterator[None]:
    """Names the switches that help when a device runs out of memory."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise InputError(
            f"the device ran out of memory ({str(error).splitlines()[0]}). Raise --config.accumulate, set "
            "--config.model.remat=True, or lower --config.batch_size or --config.data.image_size. --dry-run shows "
            "what a setting needs."
        ) from error


def _unfailing(batches: Iterator[Batch]) -> Iterator[tuple[Batch, Exception | None]]:
    """Once a batch cannot be read, the one before stands in for it, beside the error, until all hosts have stopped."""
    batch = hosts.on_each(lambda: next(batches))
    try:
        while True:
            yield batch, None
            batch = next(batches)
    except MISTAKES as error:
        yield from itertools.repeat((batch, error))


class _Trainer:
    """Carries a run from its starting state to its end, or to a request to stop."""

    def __init__(self, plan: Plan, directory: epath.Path, start: int, stack: contextlib.ExitStack) -> None:
        self.plan, self.config, self.start = plan, plan.config, start
        self.devices, self.module = placement(plan.config.parallel), plan.module()
        self.logbook: Logbook | None = None
        self.saver: Saver | None = None
        self.skipped = 0
        self.failure: Exception | None = None  # Raised at once, it would leave the other hosts waiting in a step.

        def open_files() -> None:
            self.saver = stack.enter_context(contextlib.closing(Saver(directory, plan.config.keep_checkpoints)))
            self.logbook = stack.enter_context(contextlib.closing(Logbook(directory, plan.config, start)))

        hosts.on_first(open_files)

    def read(self, step: int, outcome: Outcome, *, last: bool) -> bool:
        """Logs the outcome of `step`, counted from 1. Returns whether some host has been asked to stop."""
        outcome = self.devices.fetch(outcome)
        self.skipped = 0 if outcome.finite else self.skipped + 1
        if not outcome.finite:
            frames = self.plan.training_set().frames
            names = ", ".join(frames[index][0].name for index in self.plan.sampler().indices(step - 1))
            log.warning(f"step {step} was skipped, as its loss or gradient is not finite. Its examples: {names}")
        try:
            if self.logbook and not self.failure:
                self.logbook.step(step, outcome.averages if outcome.finite else {}, last=last)
        except OSError as error:
            self.failure = error
        if self.skipped >= self.config.max_skipped_steps:
            raise InputError(
                f"training stopped at step {step}: {self.skipped} steps in a row had a loss or gradient that is not "
                "finite. The last checkpoint is intact. Check the examples named above, or lower the learning rate."
            )
        return bool(outcome.stop)

    def validate(self, step: int, variables: Any) -> float | None:
        """Logs scores and pictures, and returns abs_rel."""
        model = DepthModel(self.module, jax.device_put(variables), self.plan.description)
        scores = validation.validate(model, self.plan.parts, self.config.validation)

        def report() -> None:
            if self.logbook and scores:
                self.logbook.scalars(step, {f"validation/{name}": value for name, value in scores.items()})
                log.info(f"step {step}: validation abs_rel {scores['abs_rel']:.4f}, delta1 {scores['delta1']:.4f}")
            if self.logbook and self.logbook.wants_pictures:
                self.logbook.pictures(step, validation.depth_pictures(model, self.plan.parts))

        hosts.on_first(report)
        return scores.get("abs_rel")

    def raise_failure(self) -> None:
        """Raises what this host has met, if anything."""
        if self.failure:
            raise self.failure

    def checkpoint(self, step: int, state: State, *, validate: bool) -> None:
        """Saves, after validating if that is due. A failed validation still saves."""
        hosts.together(self.raise_failure)  # The state may have been trained on stand-ins.
        trees, abs_rel = self.devices.fetch(state).to_trees(), None
        try:
            abs_rel = self.validate(step, trees["variables"]) if validate else None
        finally:
            hosts.on_first(lambda: self.saver.save(step, trees, abs_rel) if self.saver else None)

    def run(self, state: State, batches: Iterator[Batch]) -> int:
        """Returns the last step done."""
        config = self.config
        train_step, state = (
            self.devices.map(self.plan.step(unroll=runtime.unrolls_loops())),
            self.devices.replicate(state),
        )
        rows = hosts.own_rows(config.batch_size)
        pending: collections.deque[tuple[int, Outcome]] = collections.deque()
        stopping = False
        steps = range(self.start + 1, config.num_steps + 1)

        def send(item: tuple[int, tuple[Batch, Exception | None]]) -> tuple[Inputs, Exception | None]:
            step, (batch, unread) = item
            return self.devices.shard(Inputs.of(batch, config, step - 1, first_row=rows.start)), unread

        # A thread copies each batch ahead, so that a small model's step does not wait for it.
        sent = ordered_map(send, zip(steps, _unfailing(batches), strict=False), 1)
        with hosts.stop_requests() as requested, contextlib.closing(sent):
            for step, (inputs, unread) in zip(steps, sent, strict=True):
                self.failure = self.failure or unread
                if requested.is_set() or self.failure:
                    inputs = inputs._replace(stop=self.devices.shard(np.ones(rows.stop - rows.start, bool)))
                state, outcome = train_step(state, inputs)
                pending.append((step, outcome))
                # All hosts read the same outcome at the same step, so they stop together.
                if len(pending) > _IN_FLIGHT:
                    stopping = self.read(*pending.popleft(), last=False)
                validating = step == config.num_steps or step % config.validation.every == 0
                if stopping or validating or step % config.checkpoint_every == 0:
                    while pending:
                        done, outcome = pending.popleft()
                        stopping |= self.read(
                            done, outcome, last=done == step and (stopping or step == config.num_steps)
                        )
                    # Steps that are being skipped must not push the good checkpoints out.
                    if not self.skipped or stopping or step == config.num_steps:
                        self.checkpoint(step, state, validate=validating)
                if stopping:
                    break
        return step


def train(config: ConfigDict, workdir: files.PathLike) -> int:
    """Trains in `workdir`, from its latest checkpoint if it has one, and returns the step reached.

    That is below `config.num_steps` only if SIGTERM or Ctrl-C stopped the run.
    """
    runtime.enable_compilation_cache()
    runtime.report_idle_gpu()
    checks.check_on_all_hosts(config)
    directory = files.location(workdir)
    parts = startup.open_parts(config, directory)
    with contextlib.ExitStack() as stack:
        stack.enter_context(memory_advice())
        hosts.on_first(lambda: stack.enter_context(files.locked(directory, wait=False)))
        plan = startup.settle(config, parts, directory)
        state = startup.starting_state(plan, directory)
        if (start := int(state.step)) >= config.num_steps:
            log.info(f"{workdir} has finished its {start} steps. Raise --config.num_steps to continue.")
            return start
        for part in parts:
            part.report(plan.second_view, photometric=config.loss.photometric > 0)
        hardware = plan.description.environment
        log.info(f"training from step {start} on {hardware['devices']} x {hardware['device']}; the first step compiles")
        batches = stack.enter_context(contextlib.closing(hosts.on_each(lambda: plan.batches(start))))
        reached = _Trainer(plan, directory, start, stack).run(state, batches)
    ending = "finished" if reached == config.num_steps else "stopped; the same command resumes it"
    log.info(f"saved step {reached} in {workdir}: {ending}")
    return reached
