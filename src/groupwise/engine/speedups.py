"""Chooses a model's speed-ups: those that its device offers, and that match the plain path in a start-up trial."""

import math
from dataclasses import replace
from random import Random

import torch
from torch import Tensor

from groupwise.engine.probe import Probe
from groupwise.errors import GroupwiseError
from groupwise.model.backbone import Speedup
from groupwise.model.kernels.compile import compilable
from groupwise.model.kernels.cpu import library, llama
from groupwise.model.lora import mergeable_layers, trial_adapter
from groupwise.model.policy import Row, TreePolicy
from groupwise.model.precision import float32_compute, has_bfloat16_weights, is_coarser_than_float32
from groupwise.runtime.device import is_out_of_memory
from groupwise.types import Prompt

BF16 = "bf16"

_TOLERANCE = 1e-3  # of a result's norm
_BF16_TOLERANCE = 0.25  # this only tells rounding from a broken kernel
_ROUNDING_ALLOWANCE = 3  # for a speed-up, times the error that bfloat16 or TF32 causes without it
# Prompt lengths. FlexAttention needs whole and partial tiles, and two sizes: it compiles again for the second.
_SHORT_TRIALS, _FLEX_TRIALS = [19], [139, 267]
_STEPS = 5

Results = dict[str, Tensor]


def available_speedups(policy: TreePolicy) -> list[Speedup]:
    """Returns the speed-ups that suit the device and precision, and are worth their start-up time in any run."""
    model = policy.model
    if model.dtype == torch.float64:
        return []
    has_onednn = model.device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    speedups = [Speedup.JOINED] if policy.bf16 else [Speedup.ONEDNN, Speedup.JOINED] if has_onednn else []
    if has_bfloat16_weights(model):  # joining them would take a second copy
        speedups = []
    return speedups + ([Speedup.FLEX, Speedup.KERNEL, Speedup.GRAPHS] if model.device.type == "cuda" else [])


def suits_the_cpu_kernels(policy: TreePolicy) -> bool:
    """Returns whether the CPU kernels can run the whole model, in place of all other speed-ups."""
    model = policy.model
    is_plain = model.device.type == "cpu" and {p.dtype for p in model.parameters()} == {torch.float32}
    # In bfloat16, an adapter that was merged for sampling would lose most of its small early updates.
    has_precision = library.has_bfloat16() and not mergeable_layers(model) if policy.bf16 else library.is_supported()
    return is_plain and has_precision and bool(policy.layers) and all(map(llama.fits, policy.layers))


def with_speedups(policy: TreePolicy, wanted: list[Speedup], context: int | None) -> tuple[TreePolicy, dict[str, str]]:
    """Returns the policy with each speed-up of `wanted` that passes its trial, and why the others failed.

    bfloat16 is tried first, if the policy uses it, and is turned off if it fails. Weights that are held in bfloat16
    then need widening, so nothing else is tried.
    """
    if not wanted and not policy.bf16:
        return policy, {}
    with trial_adapter(policy.model):
        return _with_speedups(policy, wanted, context)


@torch.no_grad()
def frozen_with_speedups(policy: TreePolicy) -> tuple[TreePolicy, dict[str, str]]:
    """Like `with_speedups`, for a teacher or reference. It only scores, so it needs and is tried on nothing else."""
    wanted = [Speedup.CPU_KERNELS] * suits_the_cpu_kernels(policy)
    wanted += [Speedup.ONEDNN] * (Speedup.ONEDNN in available_speedups(policy))
    random, failures = Random(0), dict[str, str]()
    tokens = random.choices(range(min(policy.head.layer.out_features, 1000)), k=3 * _STEPS)
    rows = [Row(tuple(tokens[:_STEPS]), tuple(tokens[start:][:_STEPS])) for start in (_STEPS, 2 * _STEPS)]
    for speedup in wanted:
        candidate, want = replace(policy, speedups=(speedup,)), policy.logprobs(rows, 1.0)[0].diff()
        try:
            if (gap := _relative_error(candidate.logprobs(rows, 1.0)[0].diff(), want)) <= _TOLERANCE:
                return candidate, failures
            failures[speedup] = f"its log-probs are off by {gap:.1e} of their norm"
        except Exception as error:
            failures[speedup] = _as_a_failure(error)
    return policy, failures


def _as_a_failure(error: Exception) -> str:
    if is_out_of_memory(error):
        raise error
    if isinstance(error, GroupwiseError):
        return str(error)
    detail = str(error).strip().partition("\n")[0]
    return f"it raised {type(error).__name__}: {detail[:160]}"


def _with_speedups(policy: TreePolicy, wanted: list[Speedup], context: int | None) -> tuple[TreePolicy, dict[str, str]]:
    room = max(context - _STEPS - 3, 3) if context else _FLEX_TRIALS[-1]
    lengths = [min(length, room) for length in (_FLEX_TRIALS if Speedup.FLEX in wanted else _SHORT_TRIALS)]
    bf16, policy = policy.bf16, replace(policy, bf16=False)
    is_narrow, failures = has_bfloat16_weights(policy.model), {}
    with float32_compute(policy.model):
        exact = _trial(policy, lengths, checkpointing=is_narrow)
    limits = dict.fromkeys(exact, _TOLERANCE)

    def errors_if_within(name: str, candidate: TreePolicy, bounds: dict[str, float]) -> dict[str, float] | None:
        try:
            got = _trial(candidate, lengths)
        except Exception as error:  # a missing compiler, a shape that a kernel lacks, a step that syncs with the host
            failures[name] = _as_a_failure(error)
            return None
        errors = {part: _relative_error(got[part], want) for part, want in exact.items()}
        for part, gap in errors.items():
            if not gap <= bounds[part]:
                failures[name] = f"its {part} are off by {gap:.1e} of their norm"
                return None
        return errors

    loose = {part: 1.0 if part.startswith("gradients") else _BF16_TOLERANCE for part in exact}
    if rounding := bf16 and errors_if_within(BF16, replace(policy, bf16=True), loose):
        policy = replace(policy, bf16=True)
    elif is_narrow:
        return policy, failures
    elif is_coarser_than_float32(policy.model):
        rounding = errors_if_within("float32", policy, dict.fromkeys(exact, math.inf))
    if rounding:
        limits = {part: _TOLERANCE + _ROUNDING_ALLOWANCE * gap for part, gap in rounding.items()}
    for speedup in wanted:
        candidate = replace(policy, speedups=(*policy.speedups, speedup))
        if speedup == Speedup.COMPILE and not compilable(policy.layers):
            failures[speedup] = "the model has no decoder layers that run transformers' own forward pass"
        elif speedup == Speedup.GRAPHS and Speedup.KERNEL not in policy.speedups:
            failures[speedup] = f"they need {Speedup.KERNEL}"
        elif errors_if_within(speedup, candidate, limits):
            policy = candidate
    return policy, failures


def _relative_error(got: Tensor, want: Tensor) -> float:
    return float((got - want).norm() / want.norm().clamp(min=1e-20))


def _trial(policy: TreePolicy, lengths: list[int], *, checkpointing: bool = False) -> Results:
    """Returns the results of `_passes` at each prompt length, concatenated by name."""
    # Only FlexAttention's trials add the rarer passes. On a CPU the tests cover them, and they are slow to compile.
    results = [_passes(policy, length, checkpointing, rarer_too=len(lengths) > 1) for length in lengths]
    return {part: torch.cat([each[part].flatten() for each in results]) for part in results[0]}


def _passes(policy: TreePolicy, length: int, checkpointing: bool, *, rarer_too: bool) -> Results:
    """Returns log-probs, gradients and decoding logits for prompts with a common start and branches that fork and end.

    Log-probs and logits are given as differences between neighbours, so that an offset they all share cannot hide an
    error.
    """
    random, vocabulary = Random(0), range(min(policy.head.layer.out_features, 1000))

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(random.choices(vocabulary, k=count))

    start = tokens(length - 2)
    prompts = [start + tokens(2), start + tokens(1)]
    rows = [Row(prompt, tokens(_STEPS)) for prompt in prompts * 2]
    logps, gradients = _differentiated(policy, rows, checkpointing=checkpointing)
    results = {"log-probs": logps.diff(), "gradients": gradients}
    if rarer_too:
        results["gradients with checkpointing"] = _differentiated(policy, rows, checkpointing=True)[1]
        with torch.no_grad():
            results["log-probs without a gradient"] = policy.logprobs(rows, 1.0)[0].diff()

    # Its rows fork, end at different times, and pass through the graphs of several row counts.
    asked = [Prompt("A trial", "", prompt, {}) for prompt in prompts]
    probe = Probe.of(policy, asked, [_STEPS + 3, *range(2, _STEPS + 3)] * 2, choices=3, prefill_tokens=length - 3 or 1)
    return results | {"logits in decoding": probe.readings}


@torch.enable_grad()
def _differentiated(policy: TreePolicy, rows: list[Row], *, checkpointing: bool) -> tuple[Tensor, Tensor]:
    """Returns the rows' log-probs and the first layer's gradient, which has passed through all the other layers."""
    logps, _ = policy.logprobs(rows, 1.0, checkpointing=checkpointing)
    trained = [p for part in (*policy.layers, policy.model) for p in part.parameters() if p.requires_grad][:4]
    gradients = torch.autograd.grad(logps.sum(), trained, materialize_grads=True)
    return logps.detach(), torch.cat([gradient.flatten() for gradient in gradients])
