"""Exact, fast and easy GRPO-family reinforcement learning for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from groupwise.errors import GroupwiseError, GroupwiseWarning
from groupwise.version import __version__

if TYPE_CHECKING:
    from groupwise.audit.check import check_loss
    from groupwise.config import TrainConfig
    from groupwise.data.masking import masked_tokens
    from groupwise.data.source import Source
    from groupwise.envs.agents.verifiers import Verifiers
    from groupwise.envs.open_env import OpenEnv
    from groupwise.envs.tools import EndEpisode
    from groupwise.objective.advantages import compute_advantages
    from groupwise.objective.estimators import register_advantage
    from groupwise.objective.objective import Objective
    from groupwise.objective.surrogates import register_surrogate
    from groupwise.rewards.gym import ReasoningGym
    from groupwise.trainer.trainer import Trainer
    from groupwise.types import Episode, Group, Prompt, Rollout, Scores

__all__ = [
    "EndEpisode",
    "Episode",
    "Group",
    "GroupwiseError",
    "GroupwiseWarning",
    "Objective",
    "OpenEnv",
    "Prompt",
    "ReasoningGym",
    "Rollout",
    "Scores",
    "Source",
    "TrainConfig",
    "Trainer",
    "Verifiers",
    "__version__",
    "check_loss",
    "compute_advantages",
    "masked_tokens",
    "register_advantage",
    "register_surrogate",
]

# Imported on first use: the objective alone loads no transformers, and `groupwise --help` no torch.
_HOMES = {
    "EndEpisode": "envs.tools",
    "Episode": "types",
    "Group": "types",
    "Objective": "objective.objective",
    "OpenEnv": "envs.open_env",
    "Prompt": "types",
    "ReasoningGym": "rewards.gym",
    "Rollout": "types",
    "Scores": "types",
    "Source": "data.source",
    "TrainConfig": "config",
    "Trainer": "trainer.trainer",
    "Verifiers": "envs.agents.verifiers",
    "check_loss": "audit.check",
    "compute_advantages": "objective.advantages",
    "masked_tokens": "data.masking",
    "register_advantage": "objective.estimators",
    "register_surrogate": "objective.surrogates",
}


def __getattr__(name: str) -> Any:
    if name == "rewards":
        return import_module("groupwise.rewards")
    if name not in _HOMES:
        raise AttributeError(f"module 'groupwise' has no attribute {name!r}")
    return getattr(import_module(f"groupwise.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
