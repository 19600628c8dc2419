"""Which speed-ups a model gets: those that its device offers, and that reproduce the path without them at start-up."""

from dataclasses import replace
from random import Random

import torch
from torch import Tensor

from groupwise.policy.backbone import Speedup
from groupwise.policy.policies import Row, TreePolicy

_TOLERANCE = 1e-3  # of a result's norm
_BF16_ALLOWANCE = 3  # times the error that bfloat16 causes without any speed-up
_PARTS = ("log-probs", "gradients", "logits in decoding")
# Prompt lengths. FlexAttention needs whole and partial tiles, and two sizes: it compiles again for the second.
_SHORT_TRIALS, _FLEX_TRIALS = [11], [139, 267]
_STEPS = 5


def offered(policy: TreePolicy) -> list[Speedup]:
    """Those that are worth their start-up time in any run."""
    model = policy.model
    if model.dtype != torch.float32:
        return []
    has_onednn = model.device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    speedups = [Speedup.JOINED] if policy.bf16 else [Speedup.ONEDNN, Speedup.JOINED] if has_onednn else []
    return speedups + ([Speedup.FLEX, Speedup.GRAPHS] if model.device.type == "cuda" else [])


def sped_up(policy: TreePolicy, wanted: list[Speedup], context: int | None) -> tuple[TreePolicy, dict[Speedup, str]]:
    """The policy with each of `wanted` that passes, and what went wrong with the others."""
    if not wanted:
        return policy, {}
    room = max(context - _STEPS - 1, 3) if context else _FLEX_TRIALS[-1]
    lengths = [min(length, room) for length in (_FLEX_TRIALS if Speedup.FLEX in wanted else _SHORT_TRIALS)]
    exact = _trial(replace(policy, bf16=False), lengths)
    rounding = _errors(_trial(policy, lengths), exact) if policy.bf16 else [0.0] * len(_PARTS)

    failures = {}
    for speedup in wanted:
        candidate = replace(policy, speedups=(*policy.speedups, speedup))
        try:
            errors = _errors(_trial(candidate, lengths), exact)
        except Exception as error:  # a missing compiler, a shape that a kernel lacks, a step that waits for the host
            failures[speedup] = f"it raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"
            continue
        for part, gap, usual in zip(_PARTS, errors, rounding, strict=True):
            if not gap <= _TOLERANCE + _BF16_ALLOWANCE * usual:
                failures.setdefault(speedup, f"its {part} are off by {gap:.1e} of their norm")
        if speedup not in failures:
            policy = candidate
    return policy, failures


def _errors(got: list[Tensor], want: list[Tensor]) -> list[float]:
    return [float((a - b).norm() / b.norm().clamp(min=1e-20)) for a, b in zip(got, want, strict=True)]


def _trial(policy: TreePolicy, lengths: list[int]) -> list[Tensor]:
    results = [_passes(policy, length) for length in lengths]
    return [torch.cat([each.flatten() for each in part]) for part in zip(*results, strict=True)]


def _passes(policy: TreePolicy, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Prompts with a common start and branches that fork and end, scored and decoded. `grad` is left alone."""
    random, vocabulary = Random(0), range(min(policy.head.layer.out_features, 1000))

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(random.choices(vocabulary, k=count))

    start = tokens(length - 2)
    prompts = [start + tokens(2), start + tokens(1)]
    with torch.enable_grad():
        logps, _ = policy.score([Row(prompt, tokens(_STEPS)) for prompt in prompts * 2], 1.0)
        # The first layer's gradient has passed through all the others.
        trained = [p for part in (*policy.layers, policy.model) for p in part.parameters() if p.requires_grad][:4]
        gradients = torch.autograd.grad(logps.sum(), trained, materialize_grads=True)

    logits = []
    with policy.decoder(prefill_tokens=2 * length) as decode:
        decoding = decode(prompts, [7, 6], _STEPS + 1)
        for parents in ([0, 0, 0, 1, 1], [0, 0, 1, 2, 3, 3, 4], [0, 1, 2, 4, 5, 6], [1, 3, 5], [1]):
            decoding.advance(parents, tokens(len(parents)))
            logits.append(decoding.logits.diff())
    return logps.detach().diff(), torch.cat([gradient.flatten() for gradient in gradients]), torch.cat(logits)
