"""The counts of a model's weights and activations that decide how much memory a run takes."""

from dataclasses import dataclass, replace
from math import prod
from operator import attrgetter
from typing import Any

from torch import nn

from groupwise.model.backbone import text_layers
from groupwise.model.kernels.cpu import library, llama
from groupwise.model.lora import unwrapped
from groupwise.model.precision import Precision
from groupwise.model.recurrent.interface import ATTENTION_LAYERS, KNOWN_LAYERS, SCANNING_LAYERS, layer_types, mixers
from groupwise.model.vision import text_model

_BYTES_IN_4_BITS = 0.516  # with a quantised scale for every 64 weights
_WITHOUT_ATTENTION = ("linear_attention", "conv", "mlp", "moe")
_SCAN_COPIES = 10  # of a head's key and value, which a scan in plain torch keeps


@dataclass(frozen=True)
class ModelSizes:
    """A model's sizes, in numbers of values. They can be read from a model on the meta device."""

    trained: int
    frozen: int
    trained_linear: int  # those of `trained` that are in linear layers, the LM head included
    frozen_linear: int
    head: int
    layers: int
    width: int
    inner: int  # the width of a layer's MLP
    vocabulary: int
    cached: int  # keys and values for one token, over all layers
    state: int  # of the recurrent layers, for one sequence
    scanned: int  # what a token keeps in a scan for the backward pass, in the mean over the layers
    lora_per_rank: int  # what LoRA on all the layers' linear layers would train
    is_on_the_tree: bool  # as far as its kinds of layer tell
    kept_on_cpu_kernels: int = 0  # by a token in a layer, for the backward pass. 0 if they cannot run the model
    quantised_bytes: float | None = None  # for each frozen weight of a linear layer but the head

    @classmethod
    def of(cls, model: Any) -> "ModelSizes":
        model = unwrapped(model)
        config, width = model.config.get_text_config(), model.get_input_embeddings().weight.shape[1]
        linears = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
        unpacked = {id(layer.weight): layer.in_features * layer.out_features for layer in linears.values()}

        def count(trained: bool, only_linear: bool) -> int:
            chosen = (p for p in model.parameters() if p.requires_grad == trained)
            return sum(unpacked.get(id(p), 0 if only_linear else p.numel()) for p in chosen)

        layers = max(len(text_layers(model)), 1)
        kinds = layer_types(config) or ["full_attention"] * layers
        by_layer = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config] * len(kinds)
        attending = [each for each, kind in zip(by_layer, kinds, strict=False) if kind not in _WITHOUT_ATTENTION]
        recurrent = [] if set(kinds) <= ATTENTION_LAYERS else mixers(text_model(model))
        scans = [shape for each in recurrent if (shape := _state_shape(each))]
        convolutions = [each for mixer in recurrent for each in mixer.modules() if type(each) is nn.Conv1d]
        adaptable = [layer for name, layer in linears.items() if "lora_" not in name and "lm_head" not in name]
        return cls(
            trained=count(True, False),
            frozen=count(False, False),
            trained_linear=count(True, True),
            frozen_linear=count(False, True),
            head=config.vocab_size * width,
            layers=layers,
            width=width,
            inner=sum(_whole(each, "intermediate_size", 4 * width) for each in by_layer) // len(by_layer),
            vocabulary=config.vocab_size,
            cached=sum(_cached(each, width) for each in attending),
            lora_per_rank=sum(layer.in_features + layer.out_features for layer in adaptable),
            state=sum(map(prod, scans)) + sum(each.in_channels * (each.kernel_size[0] - 1) for each in convolutions),
            scanned=sum(heads * _SCAN_COPIES * (rows + columns) for heads, rows, columns in scans) // layers,
            is_on_the_tree=set(kinds) <= KNOWN_LAYERS and len(scans) == sum(kind in SCANNING_LAYERS for kind in kinds),
            kept_on_cpu_kernels=_kept_on_cpu_kernels(model),
            quantised_bytes=_quantised_bytes(getattr(model.config, "quantization_config", None)),
        )

    @property
    def parameters(self) -> int:
        return self.trained + self.frozen

    def with_lora(self, rank: int) -> "ModelSizes":
        """Returns the sizes that the model would have with a new adapter on all its linear layers."""
        added, linear = rank * self.lora_per_rank, self.trained_linear + self.frozen_linear
        return replace(self, trained=added, trained_linear=added, frozen=self.parameters, frozen_linear=linear)

    def in_4_bits(self) -> "ModelSizes":
        return replace(self, quantised_bytes=_BYTES_IN_4_BITS, kept_on_cpu_kernels=0)

    @property
    def quantised(self) -> int:
        return max(self.frozen_linear - self.head, 0) if self.quantised_bytes else 0

    def weight_bytes(self, precision: Precision) -> int:
        plain = (self.frozen - self.quantised) * precision.frozen.itemsize
        return 4 * self.trained + plain + int(self.quantised * (self.quantised_bytes or 0))

    def frozen_bytes(self, precision: Precision) -> int:
        """Returns the size of the weights if none is trained, as of a reference or a teacher."""
        linear = self.trained_linear + self.frozen_linear
        return replace(self, trained=0, frozen=self.parameters, frozen_linear=linear).weight_bytes(precision)

    def activations(
        self, precision: Precision, *, on_the_tree: bool, on_cpu_kernels: bool = False
    ) -> tuple[int, float]:
        """Returns the bytes that a token keeps for the backward pass, and how many times less with checkpointing.

        Off the prefix tree, a token also has logits over the whole vocabulary.
        """
        a_layer, logits = 12 * self.width + 4 * self.inner + self.scanned, 0 if on_the_tree else 6 * self.vocabulary
        if on_cpu_kernels:  # with a fifth more for the gradients in passing, and for the heap's holes
            a_layer = self.kept_on_cpu_kernels * 6 // 5
        # Under autocast over float32 weights, the residual stream and the norms stay in float32.
        each = 2.5 if precision.frozen.itemsize == 2 else 3 if precision.bf16 else precision.frozen.itemsize
        each = 4 if on_cpu_kernels else each
        gain = (self.layers * a_layer + logits) / (self.layers * self.width + 2 * a_layer + logits)
        return int(self.layers * a_layer * each) + 4 * logits, max(gain, 1)


def _kept_on_cpu_kernels(model: Any) -> int:
    layers = text_layers(model)
    return llama.kept_by(layers[0]) if layers and library.is_supported() and all(map(llama.fits, layers)) else 0


def _state_shape(mixer: Any) -> tuple[int, int, int] | None:
    """Returns the heads of a Gated DeltaNet or Mamba-2 mixer, and the shape of each one's state."""
    for names in (("num_v_heads", "head_k_dim", "head_v_dim"), ("num_heads", "head_dim", "ssm_state_size")):
        if all(hasattr(mixer, name) for name in names):
            return attrgetter(*names)(mixer)
    return None


def _cached(layer_config: Any, width: int) -> int:
    heads = _whole(layer_config, "num_attention_heads", 1)
    return 2 * _whole(layer_config, "num_key_value_heads", heads) * _whole(layer_config, "head_dim", width // heads)


def _whole(config: Any, name: str, default: int) -> int:
    value = getattr(config, name, None)
    return value if isinstance(value, int) else default


def _quantised_bytes(quantisation: Any) -> float | None:
    if quantisation is None:
        return None
    settings = quantisation if isinstance(quantisation, dict) else quantisation.to_dict()
    return _BYTES_IN_4_BITS if settings.get("load_in_4bit") or settings.get("bits") == 4 else 1.0
