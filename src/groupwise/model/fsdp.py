"""Shards a model's parameters across ranks with FSDP2, and all-gathers one when it is needed whole."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from groupwise.model.overrides import overridden

Held = TypeVar("Held")


def shard(model: PreTrainedModel, layers: list[Any], device: torch.device, *, mixed_precision: bool) -> None:
    """Shards the model in place across all ranks. A parameter on the meta device stays there.

    Each of the decoder's `layers` is all-gathered only while it runs. The rest is gathered for a whole pass, since
    ranks differ in how often they run a vision encoder. With `mixed_precision` the weights are gathered in bfloat16,
    and their gradients are still summed in float32.
    """
    from torch.distributed import get_world_size, init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (get_world_size(),))
    policy = MixedPrecisionPolicy()
    if mixed_precision:
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
    _use_every_parameter(model, layers)
    for module in (*layers, model):
        sharded: Any = fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        # Each rank's loss is its term of the step's sum, so gradients add up.
        sharded.set_gradient_divide_factor(1)
        sharded.set_force_sum_reduction_for_comms(True)


def filled(parameter: Any, read: Callable[[slice], Tensor], device: torch.device) -> nn.Parameter:
    """Returns a parameter like a sharded one on the meta device, with this rank's rows from `read`."""
    from torch.distributed.tensor import DTensor

    mesh = parameter.device_mesh
    rows = math.ceil(len(parameter) / mesh.size())
    own = read(slice(rows * mesh.get_local_rank(), rows * (mesh.get_local_rank() + 1))).to(device, parameter.dtype)
    values = DTensor.from_local(own, mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride())
    return nn.Parameter(values, parameter.requires_grad)


def as_root_forward(model: PreTrainedModel, work: Callable[[], Held]) -> Held:
    """Runs `work` as the root module's forward pass, which is when FSDP all-gathers the embeddings and the LM head."""
    if not hasattr(model, "reshard"):
        return work()
    with overridden({model: work}):
        return model()


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def own_part(tensor: Any) -> Tensor:
    """Returns this rank's shard of a tensor, or a plain tensor as it is."""
    return tensor.to_local() if is_sharded(tensor) else tensor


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
