"""Runs a model's decoder layers on one packed row, with the speed-ups that have been chosen for it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from groupwise.model.attention.block import BlockAttention
from groupwise.model.attention.flex import FlexTreeAttention
from groupwise.model.attention.interface import Attend, our_attention, run_backbone
from groupwise.model.attention.pictures import both_ways
from groupwise.model.kernels.compile import compiled, for_decoding, for_scoring
from groupwise.model.kernels.cpu import llama
from groupwise.model.kernels.cpu.attention import TreeAttention
from groupwise.model.kernels.cpu.products import prepared_product, product
from groupwise.model.kernels.fused_linear import copied_linears
from groupwise.model.kernels.linear import (
    Product,
    bfloat16_copy,
    bfloat16_linear,
    onednn_linear,
    onednn_linears,
    packed_copy,
    widening_linear,
)
from groupwise.model.lora import without_input_casts
from groupwise.model.overrides import overridden, rerouted
from groupwise.model.prefix_tree import PrefixTree
from groupwise.model.recurrent.interface import ATTENTION_LAYERS, Recurrence, layer_types, route_mixers
from groupwise.model.recurrent.tree import TreeRecurrence
from groupwise.model.vision import PlacedPictures, pictures_on_tree, text_inputs, text_model
from groupwise.types import Images


class Speedup(StrEnum):
    """An optional optimisation. Each changes results only by rounding, and is checked at start-up before it is used."""

    CPU_KERNELS = "the CPU kernels"
    ONEDNN = "oneDNN"
    JOINED = "joined projections"
    FLEX = "FlexAttention"
    KERNEL = "the Triton attention kernel"
    GRAPHS = "CUDA graphs"
    COMPILE = "torch.compile"


@dataclass(frozen=True)
class Backbone:
    """A model without its LM head, with the precision and speed-ups that it runs with."""

    model: PreTrainedModel
    bf16: bool = False
    speedups: tuple[Speedup, ...] = ()

    def __call__(
        self,
        token_ids: Tensor,
        positions: Tensor,
        attend: Attend,
        recurrence: Recurrence | None,
        pictures: Sequence[PlacedPictures] = (),
    ) -> Tensor:
        """Returns the last hidden states (tokens, width) of one packed row, with `attend` as the attention."""
        with autocast(self.model, self.bf16 and Speedup.CPU_KERNELS not in self.speedups):
            inputs = text_inputs(self.model, token_ids, pictures) | ({"seq_idx": recurrence} if recurrence else {})
            return run_backbone(self.model, inputs, positions, attend)

    def on_tree(self, tree: PrefixTree, images: Sequence[Images | None] = ()) -> Tensor:
        """Returns the last hidden state of each node. `images` has an entry for each of the tree's sequences."""
        with autocast(self.model, self.bf16 and Speedup.CPU_KERNELS not in self.speedups):
            pictures, prompts, positions = pictures_on_tree(self.model, tree, images)
        masked = FlexTreeAttention if Speedup.FLEX in self.speedups else BlockAttention
        causal = TreeAttention(tree) if Speedup.CPU_KERNELS in self.speedups else masked(tree, self.model.device)
        attend = both_ways(causal, pictures, lambda n, key, value: (key[:, prompts[n]], value[:, prompts[n]]))
        recurrence = TreeRecurrence(tree, self.model.device) if self.is_recurrent else None
        return self(tree.token_ids, positions, attend, recurrence, pictures)

    @cached_property
    def is_recurrent(self) -> bool:
        """Whether any layer is recurrent or convolutional. Such layers take a `Recurrence` from here on."""
        if set(layer_types(self.model.config)) <= ATTENTION_LAYERS:
            return False
        route_mixers(text_model(self.model))
        return True

    @property
    def product(self) -> Product:
        """Returns the matmul function to use outside the decoder layers, as in the LM head."""
        if Speedup.CPU_KERNELS in self.speedups:
            return partial(product, bf16=self.bf16)
        return bfloat16_linear if self.bf16 else onednn_linear if Speedup.ONEDNN in self.speedups else widening_linear

    @contextmanager
    def scoring(self, part: nn.Module, *, compiling: bool = True) -> Iterator[None]:
        """Sets up `part` of the model, within the block, for the passes over many tokens that compute log-probs."""
        if Speedup.CPU_KERNELS in self.speedups:
            with (
                our_attention(self.model),
                overridden(llama.for_scoring(part)),
                rerouted(llama.linears_for_scoring(part, self.bf16)),
            ):
                yield
            return
        linears = onednn_linears(part) if Speedup.ONEDNN in self.speedups else {}
        layers = text_layers(self.model) if compiling and Speedup.COMPILE in self.speedups else []
        with our_attention(self.model), rerouted(linears), compiled(layers, for_scoring), self._adapters(part):
            yield

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Sets up the model for decode steps within the block, on a copy of its weights where that is faster."""
        if Speedup.CPU_KERNELS in self.speedups:
            with torch.no_grad():
                weights = llama.weights_for_decoding(self.model, self.bf16)
                routines = {
                    layer: partial(prepared_product, weight=own, bias=bias, bf16=self.bf16)
                    for layer, (own, bias) in weights.items()
                }
                with overridden(llama.for_decoding(text_layers(self.model), weights, self.bf16)), rerouted(routines):
                    yield
            return
        copy = bfloat16_copy if self.bf16 else packed_copy if Speedup.ONEDNN in self.speedups else None
        with torch.no_grad():
            # LoRA is not merged in bfloat16, where its small early updates would mostly be rounded away.
            join, merge = Speedup.JOINED in self.speedups, not self.bf16
            linears = copied_linears(self.model, copy, join=join, merge=merge) if copy else {}
            layers = text_layers(self.model) if Speedup.COMPILE in self.speedups else []
            with autocast(self.model, self.bf16), rerouted(linears), compiled(layers, for_decoding):  # noqa: SIM117
                with self._adapters(self.model):
                    yield

    def _adapters(self, part: nn.Module) -> AbstractContextManager[None]:
        return without_input_casts(part) if self.bf16 else nullcontext()


def autocast(model: PreTrainedModel, bf16: bool) -> torch.autocast:
    """Returns the mixed-precision context: matmuls in bfloat16, whatever dtype the weights are held in."""
    # A cached copy of a weight could outlive an update, or a CUDA graph that reads it.
    return torch.autocast(model.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False)


def text_layers(model: PreTrainedModel) -> list[GradientCheckpointingLayer]:
    """Returns the language model's decoder layers."""
    return _layers(text_model(model))


def vision_layers(model: PreTrainedModel) -> list[GradientCheckpointingLayer]:
    """Returns the transformer layers outside the language model, such as the vision encoder's."""
    of_text = set(text_layers(model))
    return [layer for layer in _layers(model) if layer not in of_text]


def _layers(module: nn.Module) -> list[GradientCheckpointingLayer]:
    return [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
