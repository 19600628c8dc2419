"""Checksums of a model's weights, by which a checkpoint recognises the model that its run started from."""

from typing import Any
from zlib import crc32

import torch
from torch import nn

from groupwise.data.checksums import digest

_SAMPLED_VALUES = 4096


_SUMMED_VALUES = 1 << 20


def fingerprints(model: nn.Module) -> dict[str, int]:
    """Returns checksums of evenly spaced values of the trained and of the frozen parameters."""
    sums = {"trained": 0, "frozen": 0}
    for parameter in model.parameters():
        values, kind = parameter.data.flatten(), "trained" if parameter.requires_grad else "frozen"
        sample = values[:: 1 + len(values) // _SAMPLED_VALUES].cpu().double()
        sums[kind] = crc32(sample.numpy().tobytes(), sums[kind])
    return sums


def weights_checksum(model: Any, vocabulary: int) -> tuple[str, bool]:
    """Returns a checksum of a model's weights that is the same on any device, and whether it leaves any out.

    It leaves out what a program draws at random each time that it starts: the half of a new adapter that is multiplied
    by zeros, and the embeddings of tokens that were added to the `vocabulary`.
    """
    parameters, sums, skips = dict(model.named_parameters()), [], False
    ends = {
        id(p) for end in (model.get_input_embeddings(), model.get_output_embeddings()) if end for p in end.parameters()
    }
    for name, parameter in parameters.items():
        values = parameter.data
        if (other := _other_half(name)) in parameters and not parameters[other].any():
            values = values[:0]
        elif id(parameter) in ends:
            values = values[:vocabulary]
        skips |= values.shape != parameter.shape
        bits = values.flatten().view(torch.int32 if values.element_size() >= 4 else torch.uint8)
        sums.append(torch.stack([part.sum() for part in bits.split(_SUMMED_VALUES)]).tolist())
    scalings = [layer.scaling for layer in model.modules() if hasattr(layer, "lora_A")]
    return digest([sums, scalings]), skips


def _other_half(name: str) -> str | None:
    """Names the matrix that starts at zero, if this is the random one of a LoRA layer."""
    other = name.replace(".lora_A.", ".lora_B.").replace(".lora_embedding_B.", ".lora_embedding_A.")
    return None if other == name else other
