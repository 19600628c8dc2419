"""Builds the arguments that tell a loss about the whole step, such as token counts and verl's config."""

import inspect
import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from groupwise.audit.batches import Batch
from groupwise.objective.objective import Objective

_REQUIRED_BY_VERL = {"strategy": "fsdp", "rollout_n": 1, "ppo_micro_batch_size_per_gpu": 1}
# The defaults of verl's ActorConfig that losses read, for where verl is not in use.
_LIKE_VERL = {
    "clip_ratio": 0.2,
    "clip_ratio_low": 0.2,
    "clip_ratio_high": 0.2,
    "clip_ratio_c": 3.0,
    "tau_pos": 1.0,
    "tau_neg": 1.05,
    "loss_agg_mode": "token-mean",
}


@dataclass(frozen=True)
class Argument:
    """An argument's value, and the code that makes it in an example."""

    value: Any
    code: str
    setup: tuple[str, ...] = ()  # lines that come before `code`


def argument(keyword: str, function: Callable[..., Any], step: Batch, rows: slice) -> Argument:
    """Returns the argument `keyword` for the call that gets these `rows` of the step."""
    # Only non-empty rows count: a trainer that counts empty ones is not the loss's fault. No trainer passes 0.
    tokens, live_rows = int(step["mask"].sum()), max(int(step["mask"].any(1).sum()), 1)
    match keyword:
        case "plan":
            return _plan(function, step, rows)
        case "controller" if isinstance(function, Objective):
            return Argument(function.entropy_controller(), "loss_fn.entropy_controller()")
        case "config":
            counts = {"dp_size": 1, "batch_num_tokens": tokens, "global_batch_size": live_rows}
            return _with_counts(_config(function), counts)
        case "loss_agg_mode":
            mode = getattr(_config(function).value, "loss_agg_mode", "token-mean")
            return Argument(mode, repr(mode))
        case "num_items_in_batch":
            return Argument(step["mask"].sum(), "mask.sum()")
    count = tokens if keyword == "batch_num_tokens" else live_rows
    return Argument(count, repr(count))


def index(rows: slice) -> str:
    return "" if rows == slice(None) else f"[{rows.start or ''}:{rows.stop or ''}]"


def _plan(function: Callable[..., Any], step: Batch, rows: slice) -> Argument:
    if not isinstance(function, Objective):
        plan = Objective().plan(step["mask"])
        return Argument(plan[rows], f"groupwise.Objective().plan(mask){index(rows)}", ("import groupwise",))
    names = ("entropies", "logps", "advantages", "old_logps")
    plan = function.plan(step["mask"], **{name: step[name] for name in names})
    return Argument(plan[rows], f"loss_fn.plan(mask, {', '.join(f'{name}={name}' for name in names)}){index(rows)}")


def _config(function: Callable[..., Any]) -> Argument:
    own = inspect.signature(function).parameters.get("config")
    if own is not None and own.default not in (None, own.empty):
        setup = ("import inspect", 'config = inspect.signature(loss_fn).parameters["config"].default')
        return Argument(deepcopy(own.default), "config", setup)
    if "verl" in sys.modules:  # some of its losses assert the class
        config = import_module("verl.workers.config").ActorConfig(**_REQUIRED_BY_VERL)
        setup = ("from verl.workers.config import ActorConfig", f"config = ActorConfig({_spelled(_REQUIRED_BY_VERL)})")
        return Argument(config, "config", setup)
    config = SimpleNamespace(**_LIKE_VERL, global_batch_info={})
    config.get = vars(config).get
    made = f"config = SimpleNamespace({_spelled(_LIKE_VERL)}, global_batch_info={{}})"
    return Argument(config, "config", ("from types import SimpleNamespace", made, "config.get = vars(config).get"))


def _with_counts(config: Argument, counts: dict[str, Any]) -> Argument:
    counts = counts | {"loss_scale_factor": getattr(config.value, "loss_scale_factor", None)}
    config.value.global_batch_info.update(counts)
    return Argument(config.value, config.code, (*config.setup, f"config.global_batch_info.update({_spelled(counts)})"))


def _spelled(keywords: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in keywords.items())
