"""Shards a model's parameters across ranks with FSDP2, and all-gathers them into an unsharded copy when needed."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from groupwise.model.backbone import text_layers
from groupwise.model.overrides import overridden

Held = TypeVar("Held")


def shard(model: PreTrainedModel) -> None:
    """Shards the model in place across all ranks.

    A decoder layer is all-gathered only while it runs. The rest is gathered for a whole pass, since ranks differ in how
    often they run a vision encoder.
    """
    from torch.distributed import get_world_size, init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, layers = init_device_mesh(model.device.type, (get_world_size(),)), text_layers(model)
    _use_every_parameter(model, layers)
    for module in (*layers, model):
        sharded: Any = fully_shard(module, mesh=mesh, reshard_after_forward=True)
        # Each rank's loss is its term of the step's sum, so gradients add up.
        sharded.set_gradient_divide_factor(1)
        sharded.set_force_sum_reduction_for_comms(True)


def as_root_forward(model: PreTrainedModel, work: Callable[[], Held]) -> Held:
    """Runs `work` as the root module's forward pass, which is when FSDP all-gathers the embeddings and the LM head."""
    if not hasattr(model, "reshard"):
        return work()
    with overridden({model: work}):
        return model()


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def gathered(tensor: Any) -> Tensor:
    """Returns the full tensor: all-gathers one that FSDP has sharded by rows, or reduces one that is partial.

    A plain tensor is returned as it is.
    """
    if not is_sharded(tensor):
        return tensor
    if not tensor.placements[0].is_shard():
        return tensor.full_tensor()
    # `full_tensor` would use gloo's coalesced all-gather. Its two threads record a finished call's name without a
    # lock, and a name that long lives on the heap, which they then corrupt now and then (torch 2.13).
    own, mesh = tensor.to_local(), tensor.device_mesh
    padded = own.new_zeros(math.ceil(len(tensor) / mesh.size()), *tensor.shape[1:])
    padded[: len(own)] = own
    whole = own.new_empty(mesh.size() * len(padded), *tensor.shape[1:])
    torch.distributed.all_gather(list(whole.split(len(padded))), padded, mesh.get_group())
    return whole[: len(tensor)]


def meta_copy(holder: Held, model: nn.Module) -> Held:
    """Returns a deep copy of `holder`, which contains `model`, with the model's parameters on the meta device."""
    meta = {id(p): nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad) for p in model.parameters()}
    return deepcopy(holder, meta)


@contextmanager
def gathered_into(
    twin: nn.Module, model: nn.Module, device: torch.device | None, *, frozen_too: bool
) -> Iterator[None]:
    """All-gathers the parameters of `model` into `twin`, its `meta_copy`, for the duration of the block.

    Frozen parameters are included only if `frozen_too`. With no `device`, this rank takes part but keeps nothing.
    """
    wholes = {}
    for name, meta in twin.named_parameters():
        if frozen_too or meta.requires_grad:
            whole = gathered(model.get_parameter(name).detach())
            if device is not None:
                wholes[id(meta)] = nn.Parameter(whole.to(device), meta.requires_grad)
    places = [(module, name, p) for module in twin.modules() for name, p in module._parameters.items() if p is not None]
    try:
        for module, name, meta in places:
            module._parameters[name] = wholes.get(id(meta), meta)
        if device is not None:
            for module in twin.modules():
                module._buffers.update(
                    {name: buffer.to(device) for name, buffer in module.named_buffers(recurse=False)}
                )
        yield
    finally:
        for module, name, meta in places:
            module._parameters[name] = meta


def _use_every_parameter(model: PreTrainedModel, layers: list[Any]) -> None:
    """Adds a hook that gives a gradient to the parameters that a pass may skip, such as the vision encoder's.

    It adds them to the embeddings with a weight of 0. Otherwise a rank without images would reduce fewer gradients than
    a rank with them.
    """
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    always_used = {id(p) for part in (*layers, *ends) if part is not None for p in part.parameters()}
    names = [name for name, p in model.named_parameters() if p.requires_grad and id(p) not in always_used]

    def use(_module: nn.Module, _inputs: Any, embeddings: Tensor) -> Tensor:
        return embeddings + 0 * sum(model.get_parameter(name).flatten()[0] for name in names)

    if names:
        ends[0].register_forward_hook(use)
