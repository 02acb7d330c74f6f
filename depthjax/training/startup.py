"""Starting a run, or finding where it stopped."""

import dataclasses
import logging
import math
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from depthjax import files
from depthjax.data.divisions import SAME_MEAN
from depthjax.data.splits import HOLD_OUT_RULE
from depthjax.errors import InputError
from depthjax.storage import checkpoints
from depthjax.storage.description import BEST, FILE, LATEST, LOG, Description
from depthjax.training import checks, corpus, hosts, plan, validation, workdir
from depthjax.training import state as states

log = logging.getLogger(__name__)


def _has_saved(directory: epath.Path) -> bool:
    return any(checkpoints.steps(directory / kind) for kind in (LATEST, BEST))


def _require_latest(directory: epath.Path, stored: Description, num_steps: int) -> None:
    """Starting again erases the log. That is right only after a kill in the first save, if the same run follows."""
    if not checkpoints.steps(directory / LATEST):
        first = min(stored.config["checkpoint_every"], stored.config["validation"]["every"])
        killed = (directory / LATEST).exists() and checkpoints.steps(directory / BEST)[-1] <= first
        if not killed or num_steps != stored.config["num_steps"]:
            raise InputError(
                f"{directory}: has its best weights, but no checkpoint to resume from. Choose a new --workdir; "
                "--config.init_from starts one from the file that `depthjax export --best` writes."
            )


def _other_means(expected: dict[str, float], found: dict[str, float], wording: str) -> str:
    """The first few that differ, for a message. `wording` places the two values."""
    keys = [key for key, value in expected.items() if not math.isclose(value, found.get(key, value), rel_tol=SAME_MEAN)]
    return "".join(f"; their mean {key} {wording.format(expected[key], found[key])}" for key in keys[:3])


def _description(config: ConfigDict, parts: list[corpus.Part], directory: epath.Path) -> Description:
    """A run's own description if it has saved anything, else a new one."""
    if not _has_saved(directory):
        if any((directory / name).exists() for name in (FILE, LOG)):
            Description.of_run(directory)  # Raises if they are another program's, which must not be replaced.
        validation.check_frames(parts, config.validation)
        return plan.describe(config, parts)
    stored = Description.of_run(directory)
    _require_latest(directory, stored, config.num_steps)
    checks.check_same_run(stored.config, config, directory)
    now = plan.Plan(config, parts, stored).data_means()
    changes = _other_means(stored.data_means, now, "was {:.5g}, and is now {:.5g}")
    if changes or stored.data_digest != corpus.digest(parts):
        raise InputError(
            f"{directory}: was trained on other frames, from {', '.join(stored.config['data']['sources'])}"
            f"{changes}. Use those, or a new --workdir; --config.init_from starts one from these weights."
        )
    origin = {key: stored.config[key] for key in ("init_from", "backbone_weights")}
    for key in (key for key in origin if config[key] and config[key] != origin[key]):
        log.warning(f"{directory}: continues from its own checkpoint; to start from {config[key]}, use a new --workdir")
    settings, means = config.to_dict() | origin, now | stored.data_means
    divisions = stored.divisions or corpus.divisions(parts)
    return dataclasses.replace(
        stored, config=settings, environment=plan.environment(), data_means=means, divisions=divisions
    )


def open_parts(config: ConfigDict, directory: epath.Path) -> list[corpus.Part]:
    """The frames on every host, divided as the run in `directory` has them."""
    rule = hosts.on_first(
        lambda: Description.of_run(directory).hold_out_rule if _has_saved(directory) else HOLD_OUT_RULE
    )
    return hosts.on_each(lambda: corpus.open_parts(config, rule))


def _require_the_first_hosts_means(run: plan.Plan) -> None:
    own = {} if hosts.is_first() else run.data_means()
    if changes := _other_means(run.description.data_means, own, "is {:.5g} there, and {:.5g} here"):
        raise InputError(f"{', '.join(run.config.data.sources)}: has other frames than on host 0{changes}")


def settle(config: ConfigDict, parts: list[corpus.Part], directory: epath.Path) -> plan.Plan:
    """The plan that all hosts follow."""
    stored = hosts.on_first(lambda: _description(config, parts, directory).to_json())
    run = plan.Plan(config, parts, Description.from_json(stored, directory / FILE))
    if len(set(hosts.gather(corpus.digest(parts)))) > 1:
        raise InputError("the hosts see different frames; give each the whole dataset")
    hosts.together(lambda: _require_the_first_hosts_means(run))
    return run


def starting_state(run: plan.Plan, directory: epath.Path) -> states.State:
    """The newest sound checkpoint, or step 0, on every host."""
    module = run.module()
    template = states.abstract_state(module, run.config)
    found: list[Any] = []

    def read() -> None:
        if saved := workdir.newest_sound(directory / LATEST, ["variables", "optimizer"]):
            found.append(states.restored_state(saved[0], saved[1], template, directory))
        else:
            found.append(states.first_state(module, run.config, template))
        if found[0].step < run.config.num_steps:
            files.write_json(directory / FILE, run.description.to_json())

    hosts.on_first(read)
    return hosts.from_first(found[0] if found else states.zeros(template))
