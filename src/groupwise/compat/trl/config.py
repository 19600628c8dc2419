"""`GRPOConfig`, with TRL's fields, defaults and batch-size arithmetic. fields.py says how each field is treated."""

import re
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments
from transformers.utils import is_torch_bf16_gpu_available

from groupwise.checks import address, whole
from groupwise.compat.trl.fields import refuse_unsupported
from groupwise.errors import GroupwiseError, optional_package
from groupwise.redaction import Url, keep_secret, redacted

_SECRET_FIELD = re.compile(r"^(?:hub_|hf_|use_auth_)?token$|api_key$|secret$|password$", re.IGNORECASE)


def _without_secrets(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Returns a copy of some arguments with tokens and keys set to None and passwords hidden, at any depth."""

    def cleaned(name: Any, value: Any) -> Any:
        if isinstance(value, dict):
            return _without_secrets(value)
        if type(value) not in (str, Url):
            return value
        return None if _SECRET_FIELD.search(str(name)) else redacted(str(value))

    return {name: cleaned(name, value) for name, value in values.items()}


@dataclass(repr=False)
class GRPOConfig(TrainingArguments):
    """The training arguments of `GRPOTrainer`, with the fields and defaults of TRL's `GRPOConfig`.

    Batch sizes count completions, not prompts. docs/trl-fields.md says whether each field is honoured, ignored or
    refused. Setting a refused one raises an error.
    """

    _VALID_DICT_FIELDS = [  # noqa: RUF012 - transformers reads these from JSON on the command line
        *TrainingArguments._VALID_DICT_FIELDS,
        "model_init_kwargs",
        "generation_kwargs",
        "chat_template_kwargs",
        "transformers_continuous_batching_config",
    ]

    learning_rate: float = 1e-6
    logging_steps: float = 10
    gradient_checkpointing: bool = True
    bf16: bool | None = None
    torch_compile: bool | None = None  # None: when the run is long enough to gain
    remove_unused_columns: bool | None = False

    model_init_kwargs: dict[str, Any] | str | None = None
    trust_remote_code: bool = False
    router_aux_loss_coef: float | None = None
    disable_dropout: bool = False
    cast_lm_head_to_fp32: bool = False
    ds3_gather_for_generation: bool = True

    num_generations: int | None = 8
    num_generations_eval: int | None = None
    generation_batch_size: int | None = None
    steps_per_generation: int | None = None
    num_iterations: int = 1
    shuffle_dataset: bool | None = True
    pad_to_multiple_of: int | str | None = "auto"

    max_completion_length: int | None = 512
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    generation_kwargs: dict | str | None = None
    chat_template_kwargs: dict | str | None = None
    max_tool_calling_iterations: int | None = None
    cache_implementation: str | None = None
    use_transformers_continuous_batching: bool = False
    transformers_continuous_batching_config: dict | str | None = None
    use_transformers_paged: bool = False

    reward_weights: list[float] | None = None
    scale_rewards: str = "group"
    multi_objective_aggregation: str = "sum_then_normalize"

    loss_type: str = "dapo"
    importance_sampling_level: str = "token"
    epsilon: float = 0.2
    epsilon_high: float | None = None
    delta: float | None = None
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0
    mask_truncated_completions: bool = False
    top_entropy_quantile: float = 1.0
    off_policy_mask_threshold: float | None = None

    beta: float = 0.0
    use_bias_correction_kl: bool = True
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512

    entropy_coef: float = 0.0
    use_adaptive_entropy: bool = False
    entropy_coef_min: float = 0.0
    entropy_coef_max: float = 1.0
    entropy_coef_delta: float = 0.005
    entropy_target: float = 0.2

    use_vllm: bool = False
    vllm_mode: str = "colocate"
    vllm_model_impl: str = "vllm"
    vllm_enable_sleep_mode: bool = False
    vllm_structured_outputs_regex: str | None = None
    vllm_server_base_url: str | None = None
    vllm_server_host: str = "0.0.0.0"
    vllm_server_port: int = 8000
    vllm_server_timeout: float = 240.0
    vllm_group_port: int = 51216
    vllm_gpu_memory_utilization: float = 0.3
    vllm_max_model_length: int | None = None
    vllm_tensor_parallel_size: int = 1
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str = "sequence_mask"
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_clip_min: float | None = None
    vllm_importance_sampling_cap: float | None = None

    log_completions: bool = False
    log_multimodal: bool = True
    num_completions_to_print: int | None = None
    log_unique_prompts: bool = False
    log_completions_hub_repo: str | None = None

    def __post_init__(self) -> None:
        optional_package("accelerate", "trl")
        keep_secret(self.hub_token)
        if self.vllm_server_base_url:
            self.vllm_server_base_url = address("vllm_server_base_url", self.vllm_server_base_url)
        refuse_unsupported(self)  # first, since transformers acts on some of them at once
        if self.bf16 is None:
            self.bf16 = not (self.fp16 or self.use_cpu) and is_torch_bf16_gpu_available()
        if getattr(self, "activation_checkpointing", False) is None:  # or transformers warns of the default's old name
            self.activation_checkpointing = self.gradient_checkpointing
        super().__post_init__()
        if isinstance(self.model_init_kwargs, dict) and isinstance(token := self.model_init_kwargs.get("token"), str):
            keep_secret(token)
        if isinstance(self.scale_rewards, bool):
            self.scale_rewards = "group" if self.scale_rewards else "none"
        if self.vllm_importance_sampling_cap is not None:
            self.vllm_importance_sampling_clip_max = self.vllm_importance_sampling_cap
        self._size_the_generation()

    def __str__(self) -> str:
        return TrainingArguments.__str__(self._publishable())

    __repr__ = __str__

    def _publishable(self) -> "GRPOConfig":
        """Returns a copy without tokens and passwords."""
        clean = copy(self)
        clean.__dict__ = _without_secrets(vars(self))
        return clean

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as a dict without tokens and passwords. This is what trackers receive."""
        return _without_secrets(super().to_dict())

    def _size_the_generation(self) -> None:
        positive, size = whole(at_least=1), self.generation_batch_size
        micro_batch = positive("per_device_train_batch_size", self.per_device_train_batch_size) * self.world_size
        if self.steps_per_generation is None:
            self.steps_per_generation = self.gradient_accumulation_steps if size is None else size // micro_batch
        if size is not None and size != micro_batch * self.steps_per_generation:
            raise GroupwiseError(
                f"generation_batch_size={size} must be steps_per_generation times the {micro_batch} completions of "
                "per_device_train_batch_size on all processes. Give only one of the first two, and a multiple of that."
            )
        self.generation_batch_size = size = micro_batch * positive("steps_per_generation", self.steps_per_generation)
        if size % whole(at_least=2)("num_generations", self.num_generations):
            raise GroupwiseError(
                f"A generation of {size} completions does not hold whole groups of num_generations="
                f"{self.num_generations}. Change that, per_device_train_batch_size or gradient_accumulation_steps."
            )
