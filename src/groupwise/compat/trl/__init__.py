"""What a GRPO script imports from TRL 1.16.0, on groupwise's objective and loop. docs/migrating.md has the details."""

from groupwise.compat.trl.config import GRPOConfig
from groupwise.compat.trl.mixtures import DatasetMixtureConfig, get_dataset
from groupwise.compat.trl.rewards import (
    accuracy_reward,
    get_cosine_scaled_reward,
    get_repetition_penalty_reward,
    get_soft_overlong_punishment,
    reasoning_accuracy_reward,
    think_format_reward,
)
from groupwise.compat.trl.scripts import (
    ModelConfig,
    ScriptArguments,
    TrlParser,
    get_peft_config,
    get_quantization_config,
)
from groupwise.compat.trl.trainer import GRPOTrainer

__all__ = [
    "DatasetMixtureConfig",
    "GRPOConfig",
    "GRPOTrainer",
    "ModelConfig",
    "ScriptArguments",
    "TrlParser",
    "accuracy_reward",
    "get_cosine_scaled_reward",
    "get_dataset",
    "get_peft_config",
    "get_quantization_config",
    "get_repetition_penalty_reward",
    "get_soft_overlong_punishment",
    "reasoning_accuracy_reward",
    "think_format_reward",
]
