"""`TrainConfig`: everything about a run but the model, the data, the rewards and the objective."""

import os
import shlex
from dataclasses import dataclass
from typing import Any

import torch

from groupwise.checks import address, each, flag, mapping, number, one_of, option, optional, text, whole
from groupwise.data.masking import STRATEGIES
from groupwise.data.prompt_template import columns_in
from groupwise.engine.sampling_params import SamplingParams
from groupwise.errors import GroupwiseError
from groupwise.foreign_names import refuse_foreign_name
from groupwise.objective.objective import option_names
from groupwise.reporting.trackers import NAMES as TRACKERS

OF_OUR_OWN_VLLM = ("vllm_path", "vllm_gpus", "vllm_args")


def _folder(name: str, value: Any) -> str:
    return text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def _checkpoint(name: str, value: Any) -> str:
    """Checks a run folder with or without a step, which may be given as a pair."""
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return f"{_folder(name, value[0])}:{value[1]}" if is_pair else _folder(name, value)


def _device(name: str, value: Any) -> str:
    return text(name, str(value) if isinstance(value, torch.device) else value)


def _url(name: str, value: Any) -> str:
    """Checks a server's address, with or without the /v1 that clients of its OpenAI routes add."""
    return address(name, value).without_suffix("/v1")


def _variable(name: str, value: Any) -> str:
    """Checks the name of an environment variable. The error never quotes it, since it may be the key itself."""
    if not isinstance(value, str) or not value.isidentifier():
        raise GroupwiseError(f"{name} must be the name of an environment variable, such as VLLM_API_KEY, not a key.")
    return value


def _dtype(name: str, value: Any) -> str:
    named = str(value).lower().removeprefix("torch.") if isinstance(value, str | torch.dtype) else value
    return one_of(("float32", "bfloat16"))(name, {"fp32": "float32", "bf16": "bfloat16"}.get(str(named), named))


def _gpus(name: str, value: Any) -> tuple[int, ...]:
    """Checks GPUs' numbers, which may be written as in CUDA_VISIBLE_DEVICES."""
    if isinstance(value, str) and all(part.strip().isdecimal() for part in value.split(",")):
        value = list(map(int, value.split(",")))
    return tuple(sorted(set(each(whole(at_least=0))(name, () if value is None else value))))


def _flags(name: str, value: Any) -> tuple[str, ...]:
    """Checks a program's flags: a list of words, or one line as a shell would split it."""
    if isinstance(value, list | tuple):
        return tuple(text(f"Each of {name}", str(word) if isinstance(word, int | float) else word) for word in value)
    try:
        return () if value in (None, "") else tuple(shlex.split(text(name, value)))
    except GroupwiseError:
        raise
    except ValueError as error:
        raise GroupwiseError(f"{name} cannot be split into flags: {error}.") from error


def _policy_or_score(name: str, value: Any) -> str | float:
    return one_of(("stop", "unscored"))(name, value) if isinstance(value, str) else number()(name, value)


def _trackers(name: str, value: Any) -> tuple[str, ...]:
    named = each(one_of((*TRACKERS, "none")))(name, value or ())
    return tuple(tracker for tracker in TRACKERS if tracker in named)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(SamplingParams):
    """The settings of a run, the sampler's among them. docs/training.md describes each."""

    steps: int = option(100, whole(at_least=1))  # optimizer steps
    epochs: float | None = option(None, optional(number(above=0, at_most=1e9)))  # passes over the data, for `steps`
    prompts_per_batch: int = option(8, whole(at_least=1))
    group_size: int = option(8, whole(at_least=1))
    steps_per_generation: int = option(1, whole(at_least=1))  # updates that share out one rollout batch
    num_iterations: int = option(1, whole(at_least=1))  # passes over it
    resample_rounds: int = option(0, whole(at_least=0))  # in which tied groups are replaced
    masking_strategy: str | None = option(None, optional(one_of(STRATEGIES)))  # None: what the policy wrote
    per_turn_advantages: bool = option(False, flag)
    seed: int = option(0, whole(at_least=0))

    learning_rate: float = option(1e-6, number(at_least=0))
    lr_scheduler_type: str = option("linear", one_of(("constant", "linear", "cosine")))
    warmup_steps: int = option(0, whole(at_least=0))
    weight_decay: float = option(0.0, number(at_least=0))
    adam_beta1: float = option(0.9, number(at_least=0, below=1))
    adam_beta2: float = option(0.999, number(at_least=0, below=1))
    adam_epsilon: float = option(1e-8, number(above=0))
    optim: str = option("adamw", one_of(("adamw", "adamw_8bit")))
    optimizer_offload: bool = option(False, flag)  # keeps AdamW's state in the host's memory
    max_grad_norm: float | None = option(1.0, optional(number(at_least=0)))  # None or 0: no clipping

    router_aux_loss_coef: float | None = option(None, optional(number(at_least=0)))  # None: the model's own
    replay_routing: bool | None = option(None, optional(flag))  # None: where the sampler's experts can differ

    sync_ref_model: bool = option(False, flag)  # makes the reference a moving average of the policy
    ref_model_sync_steps: int = option(512, whole(at_least=1))
    ref_model_mixup_alpha: float = option(0.6, number(above=0, at_most=1))  # the policy's share

    teacher_top_k: int = option(20, whole(at_least=1))  # of a server, for a loss over the whole distribution
    teacher_api_key_env: str | None = option(None, optional(_variable))

    prompt_column: str = option("prompt", text)
    prompt_template: str | None = option(None, optional(text))
    system_prompt: str | None = option(None, optional(text))
    use_chat_template: bool = option(False, flag)  # makes a plain-text prompt a user's message
    chat_template_kwargs: dict[str, Any] | None = option(None, optional(mapping))
    split_special_tokens: bool = option(True, flag)  # their text, in data that goes into a chat, stays text
    processor_kwargs: dict[str, Any] | None = option(None, optional(mapping))  # how pictures are sized and split
    max_prompt_length: int | None = option(None, optional(whole(at_least=1)))
    shuffle_dataset: bool | None = option(None, optional(flag))  # None: all but streams
    check_rewards: bool = option(True, flag)
    on_reward_error: str | float = option("stop", _policy_or_score)
    reward_workers: int | None = option(None, optional(whole(at_least=1)))  # None: in this process
    reward_concurrency: int = option(256, whole(at_least=1))  # calls of one async reward at a time
    reward_timeout: float | None = option(600.0, optional(number(above=0, at_most=1e6)))  # seconds for one call

    token_budget: int | None = option(None, optional(whole(at_least=1)))  # None: to fit the device
    kv_cache_tokens: int | None = option(None, optional(whole(at_least=1)))  # None: to fit the device
    gradient_checkpointing: bool | None = option(None, optional(flag))  # None: when a group needs it
    bf16: bool | None = option(None, optional(flag))  # None: on a GPU
    dtype: str | None = option(None, optional(_dtype))  # of frozen weights. None: bfloat16 on a GPU
    load_in_4bit: bool = option(False, flag)
    trust_remote_code: bool = option(False, flag)
    revision: str | None = option(None, optional(text))  # of a model on the hub
    tokenizer_revision: str | None = option(None, optional(text))  # None: the model's, for its own tokenizer
    ref_model_revision: str | None = option(None, optional(text))
    teacher_revision: str | None = option(None, optional(text))
    torch_compile: bool | None = option(None, optional(flag))  # None: when the run is long enough to gain
    device: str | None = option(None, optional(_device))
    fsdp: bool = option(False, flag)  # shares out weights, gradients and the optimizer's state among the ranks

    engine: str | None = option(None, optional(one_of(("builtin", "vllm"))))  # None: builtin, unless there is a URL
    vllm_path: str | None = option(None, optional(_folder))  # its program or its environment
    vllm_gpus: tuple[int, ...] = option((), _gpus)  # the others train. None of them: both take turns on the same
    vllm_args: tuple[str, ...] = option((), _flags)
    vllm_server_base_url: str | None = option(None, optional(_url))  # None: the trainer starts vLLM
    vllm_server_timeout: float = option(600.0, number(above=0, at_most=1e6))  # seconds for one request
    vllm_api_key_env: str | None = option(None, optional(_variable))  # the variable that holds the key
    sampler_correction: bool = option(True, flag)
    max_staleness: int = option(0, whole(at_least=0))  # rollout batches that are sampled ahead

    eval_steps: int | None = option(None, optional(whole(at_least=1)))  # None: only at the start and the end
    save_steps: int | None = option(None, optional(whole(at_least=1)))  # None: every ten minutes
    save_total_limit: int = option(2, whole(at_least=0))  # beside the best. 0: no checkpoints
    metric_for_best_model: str | None = option(None, optional(text))  # None: eval/reward, or else reward
    greater_is_better: bool | None = option(None, optional(flag))  # None: by the metric's name
    early_stopping_patience: int | None = option(None, optional(whole(at_least=1)))  # evaluations without a gain
    early_stopping_threshold: float = option(0.0, number(at_least=0))  # which a gain must exceed

    output_dir: str | None = option(None, optional(_folder))
    resume_from: str | None = option(None, optional(_checkpoint))  # another run: RUN, RUN:STEP or RUN:best
    progress: bool = option(True, flag)
    report_to: tuple[str, ...] = option((), _trackers)
    project: str = option("groupwise", text)
    run_name: str | None = option(None, optional(text))  # None: the run folder's name

    def __new__(cls, *_: Any, **given: Any) -> "TrainConfig":
        is_a_copy = len(given) == len(cls.names())  # dataclasses.replace gives every option
        if given.get("epochs") is not None and "steps" in given and not (is_a_copy and given["steps"] == cls.steps):
            raise GroupwiseError("steps and epochs both say how long the run is. Keep one.")
        for name in given:
            refuse_foreign_name(name)
            if name in option_names():
                raise GroupwiseError(f"{name} belongs to the objective: Objective.preset(..., {name}=...).")
        return super().__new__(cls, **given)

    @property
    def longest_sequence(self) -> int | None:
        """The tokens in the longest prompt and completion together, or None if prompts have no limit."""
        return self.max_prompt_length and self.max_prompt_length + self.max_new_tokens

    @property
    def uses_vllm(self) -> bool:
        return self.engine == "vllm" or (self.engine is None and self.vllm_server_base_url is not None)

    @property
    def starts_vllm(self) -> bool:
        return self.uses_vllm and self.vllm_server_base_url is None

    @property
    def reserved_gpus(self) -> tuple[int, ...]:
        """The GPUs that the trainer must leave to vLLM."""
        return self.vllm_gpus if self.starts_vllm else ()

    @property
    def asks_for_bf16(self) -> bool | None:
        """Whether matmuls must be in bfloat16, as they must with weights in it. None leaves that to the device."""
        return True if self.dtype == "bfloat16" else self.bf16

    @property
    def allows_cpu_kernels(self) -> bool:
        """False if the run asks to be compiled, or will hold or gather some weights in bfloat16."""
        return not (self.torch_compile or self.dtype == "bfloat16" or (self.bf16 and self.fsdp))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature == 0:
            raise GroupwiseError(
                "temperature must be above 0 for training, or a group's completions are all the same. "
                "For greedy answers, use evaluate(..., temperature=0)."
            )
        if self.prompt_template is not None:
            if self.prompt_column != "prompt":
                raise GroupwiseError("prompt_template and prompt_column both say what the prompt is. Keep one.")
            if not columns_in(self.prompt_template):
                raise GroupwiseError("prompt_template names no column. Write one in braces, as in 'Solve: {question}'.")
        if not self.sync_ref_model:
            self.refuse_changed(("ref_model_sync_steps", "ref_model_mixup_alpha"), unless="sync_ref_model")
        elif self.ref_model_sync_steps >= self.steps and self.epochs is None:
            raise GroupwiseError(
                f"With ref_model_sync_steps={self.ref_model_sync_steps}, the reference would never move within "
                f"{self.steps} steps. Lower it."
            )
        if self.dtype == "bfloat16" and self.bf16 is False:
            raise GroupwiseError("dtype='bfloat16' computes in bfloat16, which bf16=False forbids. Keep one.")
        self._check_engine()
        self._check_early_stopping()
        if self.output_dir is None or not self.save_total_limit:
            of_checkpoints = [
                "save_steps",
                *("metric_for_best_model", "greater_is_better") * (not self.early_stopping_patience),
            ]
            self.refuse_changed(of_checkpoints, unless="save_total_limit above 0" if self.output_dir else "output_dir")
        if self.output_dir is None and self.save_total_limit:
            self.refuse_changed(["save_total_limit"], unless="output_dir")
        if self.output_dir is None:
            self.refuse_changed(["report_to"], unless="output_dir")
        if not {"wandb", "trackio", "mlflow"} & set(self.report_to):
            self.refuse_changed(["project", "run_name"], unless="wandb, trackio or mlflow in report_to")
        if self.resample_rounds and self.group_size == 1:
            raise GroupwiseError("With group_size=1 every group is tied. Raise it, or remove resample_rounds.")
        if self.steps_per_generation > (rows := self.prompts_per_batch * self.group_size):
            raise GroupwiseError(
                f"steps_per_generation={self.steps_per_generation} cannot share out {rows} completions. "
                "Lower it, or raise prompts_per_batch."
            )

    def _check_early_stopping(self) -> None:
        if self.early_stopping_patience is None:
            self.refuse_changed(["early_stopping_threshold"], unless="early_stopping_patience")
        elif self.eval_steps is None:
            self.refuse_changed(["early_stopping_patience"], unless="eval_steps")
        elif not (self.metric_for_best_model or "eval/").startswith("eval/"):
            raise GroupwiseError("Early stopping watches a held-out figure. Start metric_for_best_model with eval/.")

    def _check_engine(self) -> None:
        if self.kv_cache_tokens and self.kv_cache_tokens < (least := self.longest_sequence or self.max_new_tokens + 1):
            raise GroupwiseError(
                f"kv_cache_tokens={self.kv_cache_tokens} cannot hold one prompt with its completion. Raise it to at "
                f"least {least:,}{' plus the longest prompt' * (not self.max_prompt_length)}, or remove it."
            )
        if self.kv_cache_tokens and self.uses_vllm and not self.starts_vllm:
            raise GroupwiseError("kv_cache_tokens cannot size the cache of a server that you have started. Remove it.")
        if self.engine == "builtin":  # one flag switches a recipe's engine, so vLLM's options may stay
            return
        if not self.uses_vllm:
            self.refuse_changed([*OF_OUR_OWN_VLLM, "vllm_server_timeout"], unless="engine='vllm'")
        if self.vllm_server_base_url is None:
            self.refuse_changed(["vllm_api_key_env"], unless="vllm_server_base_url")
        elif unused := [name for name in OF_OUR_OWN_VLLM if getattr(self, name)]:
            raise GroupwiseError(f"{unused[0]} is for a vLLM that groupwise starts. Remove it or vllm_server_base_url.")
        elif self.vllm_api_key_env and getattr(self.vllm_server_base_url, "headers", None):
            raise GroupwiseError("vllm_server_base_url has a password and vllm_api_key_env names a key. Keep one.")

    def sampling(self, **changes: Any) -> SamplingParams:
        return SamplingParams(**{name: getattr(self, name) for name in SamplingParams.names()} | changes)


def is_greater_better(metric: str, setting: bool | None) -> bool:
    """Returns `greater_is_better`. If that is not set, a loss is best at its lowest and all else at its highest."""
    return not metric.endswith(("loss", "nll", "teacher_divergence")) if setting is None else setting
