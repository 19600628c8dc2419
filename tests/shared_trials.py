"""Importing this makes trainers of one architecture share their start-up checks, which outlast most tiny runs.

Only a pass is shared, and of the speed-ups only those of a CPU in float32, without compiling. A test that makes a
trainer's check fail takes the fixture `own_trials`.
"""

from dataclasses import replace

from groupwise.engine.speedups import with_speedups
from groupwise.engine.startup_check import choose_policy
from groupwise.model.backbone import Speedup
from groupwise.model.policy import TreePolicy
from groupwise.trainer import models

_ON_THE_TREE, _SPED_UP = {}, set()


def _architecture(model):
    parameters = tuple((name, each.shape, each.dtype, each.requires_grad) for name, each in model.named_parameters())
    patches = tuple(
        (type(m), len(m._forward_hooks), len(m._forward_pre_hooks), "forward" in vars(m)) for m in model.modules()
    )
    return parameters, patches, repr(vars(model.config)), model.device


def _choose_policy(model):
    if (known := _ON_THE_TREE.get(key := _architecture(model))) is not None:
        head, cache_bytes = known
        return TreePolicy(model.eval(), replace(head, layer=model.get_output_embeddings()), cache_bytes)
    if isinstance(policy := choose_policy(model), TreePolicy):
        _ON_THE_TREE[key] = replace(policy.head, layer=None), policy.cache_bytes_per_token
    return policy


def _with_speedups(policy, wanted, context):
    key = _architecture(policy.model), *wanted
    is_shared = not policy.bf16 and wanted in ([Speedup.CPU_KERNELS], [Speedup.ONEDNN, Speedup.JOINED])
    if is_shared and key in _SPED_UP:
        return replace(policy, speedups=tuple(wanted)), {}
    policy, failures = with_speedups(policy, wanted, context)
    if is_shared and not failures:
        _SPED_UP.add(key)
    return policy, failures


models.choose_policy, models.with_speedups = _choose_policy, _with_speedups
