"""Estimates how a run divides a device's memory, from the model's sizes alone, and sizes its token budget."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import torch

from groupwise.config import TrainConfig
from groupwise.engine.vllm.command import gpus_for_a_copy
from groupwise.errors import GroupwiseError
from groupwise.learner.reference import is_halved
from groupwise.model.backbone import text_layers
from groupwise.model.deferred.layers import layers_to_check
from groupwise.model.deferred.pretrained import kept_in_float32
from groupwise.model.kernels.cpu import library
from groupwise.model.lora import has_adapter, unwrapped
from groupwise.model.precision import Precision
from groupwise.model.sizes import ModelSizes
from groupwise.rollout.managed_vllm import LARGEST_SHARE, SPARE_BYTES
from groupwise.trainer.placement import precision_of

GB = 10**9
ASSUMED_PROMPT_TOKENS = 512  # without max_prompt_length

_CPU_ACTIVATIONS = 2 << 30  # more is no faster there
_SHARE_FOR_ACTIVATIONS = 0.6  # of an accelerator's spare memory. The rest allows for the estimate's error
_SMALLEST_BUDGET = {"cpu": 512, "cuda": 128, "mps": 128}
_LARGEST_BUDGET = {"cpu": 16384, "cuda": 16384, "mps": 2048}  # attention on MPS keeps tokens x tokens
# On a CPU: Python, torch and transformers. On a GPU: CUDA's context, kernels and workspaces, and the LM head's tiles.
_RUNTIME = {"cpu": 0.8 * GB, "cuda": 1.5 * GB, "mps": 1 * GB}
_SLEEPING_VLLM, _VLLM_RUNTIME, _VLLM_ON_A_CPU = 1.5 * GB, 3 * GB, 2 * GB
_LARGEST_CPU_CACHE = 4 * GB
_LOGIT_COPIES = 3  # in a draw
_LAYERS_ALIVE = 1.5  # whose activations a pass without a gradient holds at a time
_USABLE = 0.95  # of an accelerator's memory. The rest allows for the allocator's waste
_SHARE_FOR_A_STEP = 0.1  # of the sampler's memory, for logits, and again for a prefill
_SHARE_FOR_STATES = 0.5  # of recurrent layers, of which each row in flight has one
_ROWS_THAT_FILL_A_CPU, _MOST_ROWS = 128, 1024
_MOST_PREFILL_TOKENS = {"cpu": 2048, "cuda": 8192, "mps": 2048}
_MOST_REMEDIES = 4
_A_SERVER = "http://HOST:8000"


@dataclass(frozen=True)
class Hardware:
    """The device of each of a run's processes. All the processes share a CPU's memory."""

    kind: str  # cpu, cuda or mps
    bytes: float
    processes: int = 1


@dataclass(frozen=True)
class Sharding:
    """The parts of a model that a rank holds whole under FSDP, in numbers of weights."""

    outside_layers: int = 0
    a_layer: int = 0
    checked: int | None = None  # all that the start-up check holds. None: the model is loaded whole
    can_be_rounded: bool = False  # to bfloat16, as it is gathered

    @classmethod
    def of(cls, model: Any, *, is_deferred: bool) -> "Sharding":
        """An adapter's base is gathered as it is held, and so is a model that keeps some weights from bfloat16."""
        model = unwrapped(model)
        layers = [sum(p.numel() for p in layer.parameters()) for layer in text_layers(model)]
        outside = sum(p.numel() for p in model.parameters()) - sum(layers)
        checked = outside + sum(layers[: layers_to_check(model)]) if is_deferred else None
        return cls(outside, max(layers, default=0), checked, not has_adapter(model) and not kept_in_float32(model))


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that decides a run's memory."""

    sizes: ModelSizes
    config: TrainConfig
    precision: Precision
    hardware: Hardware
    on_the_tree: bool = True
    has_kl: bool = False
    ref_model_bytes: int | None = None  # of another model than the starting one
    teacher_bytes: int = 0
    sharding: Sharding = Sharding()

    @property
    def on_cpu_kernels(self) -> bool:
        is_plain = (
            self.hardware.kind == "cpu" and self.precision.frozen == torch.float32 and self.config.allows_cpu_kernels
        )
        is_plain &= not self.precision.bf16 or (library.has_bfloat16() and not self.sizes.frozen_linear)
        return is_plain and self.on_the_tree and self.sizes.kept_on_cpu_kernels > 0

    @property
    def has_mixed_precision(self) -> bool:
        """Whether FSDP gathers float32 weights in bfloat16."""
        config = self.config
        return config.fsdp and self.precision.bf16 and config.dtype != "float32" and self.sharding.can_be_rounded


@dataclass(frozen=True)
class MemoryPlan:
    """A run's estimated memory on one device: for each phase, the bytes of each part."""

    phases: dict[str, dict[str, float]]
    available: float
    token_budget: int
    kv_cache_tokens: int
    kv_cache_bytes: int
    rows: int  # that the built-in sampler may have in flight
    prefill_tokens: int  # in one of its steps

    @property
    def peak(self) -> float:
        return max(sum(parts.values()) for parts in self.phases.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.available


def plan_memory(job: Job) -> MemoryPlan:
    """Returns the estimate for a job, with the token budget that its run uses."""
    sizes, config, hardware = job.sizes, job.config, job.hardware
    in_a_pass = Precision(True, torch.bfloat16) if job.has_mixed_precision else job.precision
    a_token, gain = sizes.activations(in_a_pass, on_the_tree=job.on_the_tree, on_cpu_kernels=job.on_cpu_kernels)
    held = _held(job)
    update = held | _beside_activations(job)
    room = (
        _CPU_ACTIVATIONS if hardware.kind == "cpu" else _SHARE_FOR_ACTIVATIONS * (hardware.bytes - sum(update.values()))
    )
    fitting = min(max(int(room // a_token) // 64 * 64, _SMALLEST_BUDGET[hardware.kind]), _LARGEST_BUDGET[hardware.kind])
    budget = config.token_budget or fitting

    # A micro-batch holds no more than the step has, and no less than one row.
    kept = max(min(budget, _tokens(job) / config.steps_per_generation), _longest(job) / gain)
    if config.gradient_checkpointing is not None:
        kept = max(min(budget, _tokens(job)), _longest(job)) / (gain if config.gradient_checkpointing else 1)
    update["activations"] = kept * a_token

    a_cached_token = max(sizes.cached * (2 if job.precision.bf16 else 4), 1)
    sampling = held | {"copies of weights": _sampler_copy(job) + sizes.weight_bytes(job.precision) * (_shards(job) > 1)}
    # On a CPU the sampler gets the memory that activations have in the update, and elsewhere all that is left.
    room = budget * a_token if hardware.kind == "cpu" else _USABLE * hardware.bytes - sum(sampling.values())
    a_row, a_prefilled = _LOGIT_COPIES * 4 * sizes.vocabulary, a_token / sizes.layers * _LAYERS_ALIVE
    a_state = 4 * sizes.state
    rows, prefill_tokens = _ROWS_THAT_FILL_A_CPU, int(min(budget * gain, _MOST_PREFILL_TOKENS[hardware.kind]))
    if hardware.kind != "cpu":
        rows = int(min(max(_SHARE_FOR_A_STEP * room / a_row, 16), _MOST_ROWS))
        prefill_tokens = int(min(max(_SHARE_FOR_A_STEP * room / a_prefilled, 256), prefill_tokens))
        rows = int(min(rows, max(_SHARE_FOR_STATES * room / max(a_state, 1), 1)))
        room -= (
            rows * a_row + min(rows, _rows(job) * (1 + config.max_staleness)) * a_state + prefill_tokens * a_prefilled
        )
    if config.uses_vllm:
        sampling, cache_tokens = _sampling_on_vllm(job, held, a_cached_token)
    else:
        cache_tokens = config.kv_cache_tokens or max(int(room // a_cached_token), _longest(job))
        in_flight = min(rows, _rows(job) * (1 + config.max_staleness))
        # A GPU holds the pool whole. A CPU's pages take memory only once written, but torch copies the prompts.
        needed = in_flight * _longest(job) if hardware.kind != "cpu" else _tokens(job) * in_flight / _rows(job)
        copied = (_longest(job) - config.max_new_tokens) * in_flight / config.group_size
        copied *= hardware.kind == "cpu" and not job.on_cpu_kernels
        sampling["KV cache"] = (min(cache_tokens, needed) + min(cache_tokens, copied)) * a_cached_token
        sampling["recurrent state"] = in_flight * a_state
        sampling["activations"] = in_flight * a_row + min(prefill_tokens, _tokens(job)) * a_prefilled
    phases, cache_bytes = (
        {"start-up": _start_up(job), "sampling": sampling, "update": update},
        cache_tokens * a_cached_token,
    )
    if hardware.kind == "cpu":
        phases = {phase: {k: v * hardware.processes for k, v in parts.items()} for phase, parts in phases.items()}
    if config.starts_vllm and hardware.kind == "cpu":
        server = sizes.parameters * (2 if job.precision.bf16 else 4) + cache_bytes + _VLLM_ON_A_CPU
        phases["sampling"]["vLLM"] = phases["update"]["vLLM"] = server
    phases = {phase: {name: size for name, size in parts.items() if size} for phase, parts in phases.items()}
    return MemoryPlan(phases, hardware.bytes, budget, cache_tokens, cache_bytes, rows, prefill_tokens)


def check_room_to_gather(job: Job) -> None:
    """Refuses FSDP with the built-in sampler, which needs all the weights on every rank, if they cannot fit."""
    if _shards(job) == 1 or job.config.uses_vllm:
        return
    sampling = plan_memory(job).phases["sampling"]
    needed = sum(
        sampling.get(part, 0) for part in ("weights", "reference", "teacher", "optimizer", "copies of weights")
    )
    if needed > job.hardware.bytes:
        raise GroupwiseError(
            f"The built-in sampler gathers the whole model on every rank, which takes {needed / GB:,.1f} of "
            f"{job.hardware.bytes / GB:,.1f} GB. Set engine to vllm, or give vllm_server_base_url, and fsdp sends the "
            "weights a layer at a time."
        )


def _longest(job: Job) -> int:
    return (job.config.max_prompt_length or ASSUMED_PROMPT_TOKENS) + job.config.max_new_tokens


def _rows(job: Job) -> int:
    """Returns the completions in one process's share of a batch."""
    return -(-job.config.prompts_per_batch // job.hardware.processes) * job.config.group_size


def _tokens(job: Job) -> float:
    """Returns the most tokens in that share, with each prompt counted once."""
    new = job.config.max_new_tokens
    return _rows(job) * (new + (_longest(job) - new) / job.config.group_size)


def _shards(job: Job) -> int:
    return job.hardware.processes if job.config.fsdp else 1


def _reference(job: Job) -> float:
    if job.ref_model_bytes is not None:
        return job.ref_model_bytes
    halved = max(job.sizes.trained_linear - job.sizes.head * (not job.sizes.frozen), 0)
    return job.has_kl * (4 * job.sizes.trained - 2 * halved * is_halved(job.precision.bf16, job.config))


def _held(job: Job) -> dict[str, float]:
    """Returns what stays on the device from one step to the next."""
    config, shards = job.config, _shards(job)
    moments = 0 if config.optimizer_offload else 2.03 if config.optim == "adamw_8bit" else 8
    shares_a_gpu = config.starts_vllm and not config.vllm_gpus and job.hardware.kind == "cuda"
    return {
        "weights": job.sizes.weight_bytes(job.precision) / shards,
        "reference": _reference(job) / shards,
        "teacher": job.teacher_bytes / shards,
        "optimizer": moments * job.sizes.trained / shards,
        "runtime": _RUNTIME[job.hardware.kind] + _SLEEPING_VLLM * shares_a_gpu,
    }


def _float32_linear(job: Job) -> int:
    """Returns how many weights of linear layers are float32, which are those that get a faster copy."""
    sizes = job.sizes
    return sizes.trained_linear + (sizes.frozen_linear - sizes.quantised) * (job.precision.frozen.itemsize == 4)


def _beside_activations(job: Job) -> dict[str, float]:
    sizes, shards = job.sizes, _shards(job)
    # Autocast keeps them for the backward pass.
    copies = 2 * _float32_linear(job) * (job.precision.bf16 and not job.has_mixed_precision)
    return {"gradients": 4 * sizes.trained / shards, "copies of weights": copies + _gathered(job) * (shards > 1)}


def _gathered(job: Job) -> float:
    """Returns the bytes that FSDP holds whole in a backward pass.

    They are what lies outside the layers, with the head's gradient; a layer and the next; and one layer's gradient, as
    it is computed and as it is summed in float32.
    """
    sizes, layer = job.sizes, job.sharding.a_layer
    each, trained = 2 if job.has_mixed_precision else job.precision.frozen.itemsize, sizes.trained / sizes.parameters
    return each * (job.sharding.outside_layers + 2 * layer) + trained * (each * sizes.head + (each + 4) * layer)


def _start_up(job: Job) -> dict[str, float]:
    """Every process loads the model and checks it in float32. With FSDP, it does so with only the first layers."""
    sizes, weights = job.sizes, float(job.sizes.weight_bytes(job.precision))
    widened = 4 * max(sizes.head, sizes.parameters / sizes.layers) * (job.precision.frozen.itemsize == 2)
    copies = max(_sampler_copy(job), _reference(job))
    if job.config.fsdp and job.sharding.checked is not None:
        share, outside = job.sharding.checked / sizes.parameters, job.sharding.outside_layers / sizes.parameters
        weights, copies = weights * max(share, outside + 1 / _shards(job)), copies * share
    return {"weights": weights, "copies of weights": max(widened, copies), "runtime": _RUNTIME[job.hardware.kind]}


def _sampler_copy(job: Job) -> float:
    if job.on_cpu_kernels and not (job.sizes.frozen_linear or job.precision.bf16):
        return 0
    each = 2 if job.precision.bf16 else 4 if job.hardware.kind == "cpu" else 0
    return each * _float32_linear(job) * job.on_the_tree


def _sampling_on_vllm(job: Job, held: dict[str, float], a_token: int) -> tuple[dict[str, float], int]:
    """Returns the parts on a GPU that vLLM samples on, and the tokens that its KV cache holds."""
    config, hardware = job.config, job.hardware
    if _shards(job) > 1 and not job.sizes.frozen:  # a part to send, in bfloat16, and a weight as it is gathered
        held = held | {
            "copies of weights": 2 * max(job.sharding.outside_layers, job.sharding.a_layer) + 4 * job.sizes.head
        }
    if not config.starts_vllm:
        return dict(held), 0
    if hardware.kind != "cuda":  # with room for an evaluation's longer rows, and for vLLM's large pages
        wanted = min(2 * _tokens(job) * hardware.processes * a_token, _LARGEST_CPU_CACHE)
        return dict(held), config.kv_cache_tokens or int(max(wanted, 2 * _longest(job) * a_token, 1 << 27) // a_token)
    spread, stays = gpus_for_a_copy(config.vllm_args), 0.0
    if not config.vllm_gpus:  # the trainer's tensors move to the host, apart from FSDP's shards
        shards = held["weights"] + held["reference"] + 12 * job.sizes.trained / _shards(job)
        stays = _RUNTIME["cuda"] + shards * config.fsdp
    server = job.sizes.parameters * (2 if job.precision.bf16 else 4) / spread + _VLLM_RUNTIME
    share = min(LARGEST_SHARE * hardware.bytes, hardware.bytes - stays - SPARE_BYTES)
    tokens = config.kv_cache_tokens or max(int((share - server) * spread // a_token), _longest(job))
    return {"vLLM": server, "KV cache": tokens * a_token / spread, "runtime": stays}, tokens


def remedies(job: Job) -> list[list[str]]:
    """Returns the smallest sets of changes with which the job would fit, the mildest first."""
    changes, found = dict(_changes(job)), list[list[str]]()
    for count in range(1, len(changes) + 1):
        for names in combinations(changes, count):
            if len(found) == _MOST_REMEDIES or any(set(each) <= set(names) for each in found):
                continue
            changed = job
            try:
                for name in names:
                    changed = changes[name](changed)
            except ValueError:  # settings that refuse each other
                continue
            if _is_allowed(changed) and plan_memory(_with_its_precision(changed)).fits:
                found.append(list(names))
    return found


def _with_its_precision(job: Job) -> Job:
    bf16 = job.precision.bf16 or bool(job.config.asks_for_bf16)
    return replace(job, precision=precision_of(bf16, job.hardware.kind, job.config, job.sizes.frozen > 0))


def _is_allowed(job: Job) -> bool:
    config, sizes = job.config, job.sizes
    is_8bit = config.optim == "adamw_8bit"
    if config.optimizer_offload and (is_8bit or config.fsdp):
        return False
    return not (config.fsdp and (is_8bit or sizes.quantised_bytes)) and bool(sizes.frozen or not sizes.quantised_bytes)


def _changes(job: Job) -> Iterator[tuple[str, Callable[[Job], Job]]]:
    """Yields the settings that could save memory, in the order of what they cost."""
    config, hardware, on_a_gpu = job.config, job.hardware, job.hardware.kind == "cuda"

    def setting(**options: object) -> Callable[[Job], Job]:
        return lambda job: replace(job, config=replace(job.config, **options))  # type: ignore[arg-type]

    if config.token_budget:
        yield "no token_budget", setting(token_budget=None)
    if config.kv_cache_tokens:
        yield "no kv_cache_tokens", setting(kv_cache_tokens=None)
    if config.gradient_checkpointing is False:
        yield "no gradient_checkpointing: false", setting(gradient_checkpointing=None)
    if job.precision.frozen.itemsize == 4 and (config.dtype or not on_a_gpu or config.bf16 is False):
        yield "dtype: bfloat16", setting(dtype="bfloat16", bf16=None)
    if on_a_gpu and hardware.processes > 1 and not config.fsdp:
        yield "fsdp: true", setting(fsdp=True)
    if on_a_gpu and hardware.processes > 1 and not config.uses_vllm and not config.max_staleness:
        yield "engine: vllm", setting(engine="vllm")
    if on_a_gpu and hardware.processes > 1 and not config.vllm_server_base_url and config.engine != "builtin":
        yield f"vllm_server_base_url: {_A_SERVER}", setting(vllm_server_base_url=_A_SERVER)
    if on_a_gpu and not config.optimizer_offload:
        yield "optimizer_offload: true", setting(optimizer_offload=True)
    if config.optim != "adamw_8bit":
        yield "optim: adamw_8bit", setting(optim="adamw_8bit")
    if not job.sizes.frozen:
        yield (
            "peft_config: {r: 16, target_modules: all-linear}",
            lambda job: replace(
                job, sizes=job.sizes.with_lora(16), sharding=replace(job.sharding, can_be_rounded=False)
            ),
        )
    if config.starts_vllm and not config.max_staleness:
        yield "engine: builtin", setting(engine="builtin")
    if not job.sizes.quantised_bytes:
        yield "load_in_4bit: true", lambda job: replace(job, sizes=job.sizes.in_4_bits())
    if config.max_new_tokens >= 1024:
        yield f"max_new_tokens: {config.max_new_tokens // 2}", setting(max_new_tokens=config.max_new_tokens // 2)


def memory_lines(plan: MemoryPlan, fixes: list[list[str]]) -> list[str]:
    """Returns the start-up lines on memory: the largest phase with its parts, and what would fit if this does not."""
    phase, parts = max(plan.phases.items(), key=lambda item: sum(item[1].values()))
    largest_first = sorted(parts.items(), key=lambda part: -part[1])
    shown = ", ".join(f"{name} {size / GB:.1f}" for name, size in largest_first if size >= 0.05 * GB)
    line = f"Memory: an estimated {plan.peak / GB:,.1f} of {plan.available / GB:,.1f} GB, most in {phase} ({shown})"
    return [line] if plan.fits else [line, "This probably does not fit.", *remedy_lines(fixes)]


def remedy_lines(fixes: list[list[str]]) -> list[str]:
    if not fixes:
        return ["No setting would make it fit. Use a smaller model, or a device with more memory."]
    return ["It would fit with any one of these lines:", *(f"  {', with '.join(names)}" for names in fixes)]
