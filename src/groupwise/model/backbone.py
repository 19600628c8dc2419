"""A model's layers on one packed row, with whichever speed-ups have been chosen for it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from groupwise.model.attention.block import BlockAttention
from groupwise.model.attention.flex import FlexTreeAttention
from groupwise.model.attention.interface import Attend, our_attention, run_backbone
from groupwise.model.kernels.compile import compiled, for_decoding, for_scoring
from groupwise.model.kernels.fused_linear import copied_linears
from groupwise.model.kernels.linear import (
    Product,
    bfloat16_copy,
    bfloat16_linear,
    onednn_linear,
    onednn_linears,
    packed_copy,
)
from groupwise.model.overrides import rerouted
from groupwise.model.prefix_tree import PrefixTree
from groupwise.model.vision import embedded, text_model
from groupwise.types import Images


class Speedup(StrEnum):
    """Each changes results by rounding alone, and is checked against the path without it before it is used."""

    ONEDNN = "oneDNN"
    JOINED = "joined projections"
    FLEX = "FlexAttention"
    GRAPHS = "CUDA graphs"
    COMPILE = "torch.compile"


@dataclass(frozen=True)
class Backbone:
    model: PreTrainedModel
    bf16: bool = False
    speedups: tuple[Speedup, ...] = ()

    def __call__(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        with autocast(self.model, self.bf16):
            return run_backbone(self.model, tokens, positions, attend)

    def inputs(self, tree: PrefixTree, images: Sequence[Images | None]) -> tuple[Tensor, Tensor]:
        """The tree's tokens and positions. `images` has an entry for each of its sequences."""
        if not any(images):
            return tree.token_ids, tree.positions
        with autocast(self.model, self.bf16):
            return embedded(self.model, tree, images)

    @property
    def product(self) -> Product:
        """The routine for products outside the layers."""
        return bfloat16_linear if self.bf16 else onednn_linear if Speedup.ONEDNN in self.speedups else linear

    def tree_attention(self, tree: PrefixTree) -> Attend:
        return (FlexTreeAttention if Speedup.FLEX in self.speedups else BlockAttention)(tree, self.model.device)

    @contextmanager
    def scoring(self, part: nn.Module, *, compiling: bool = True) -> Iterator[None]:
        """Sets up `part` of the model for passes over many tokens."""
        linears = onednn_linears(part) if Speedup.ONEDNN in self.speedups else {}
        layers = text_layers(self.model) if compiling and Speedup.COMPILE in self.speedups else []
        with our_attention(self.model), rerouted(linears), compiled(layers, for_scoring):
            yield

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Sets up the model for steps of few tokens, on a copy of its weights where that is faster."""
        copy = bfloat16_copy if self.bf16 else packed_copy if Speedup.ONEDNN in self.speedups else None
        with torch.no_grad():
            # Added to a weight in bfloat16, most of a young adapter would be rounded away.
            join, merge = Speedup.JOINED in self.speedups, not self.bf16
            linears = copied_linears(self.model, copy, join=join, merge=merge) if copy else {}
            layers = text_layers(self.model) if Speedup.COMPILE in self.speedups else []
            with autocast(self.model, self.bf16), rerouted(linears), compiled(layers, for_decoding):
                yield


def autocast(model: PreTrainedModel, bf16: bool) -> torch.autocast:
    """Products in bfloat16, while weights, gradients and the residual stream stay in float32."""
    # A cached copy of a weight could outlive an update, or a CUDA graph that reads it.
    return torch.autocast(model.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False)


def text_layers(model: PreTrainedModel) -> list[GradientCheckpointingLayer]:
    return _layers(text_model(model))


def vision_layers(model: PreTrainedModel) -> list[GradientCheckpointingLayer]:
    of_text = set(text_layers(model))
    return [layer for layer in _layers(model) if layer not in of_text]


def _layers(module: nn.Module) -> list[GradientCheckpointingLayer]:
    return [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
