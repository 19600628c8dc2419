"""Runs the decoder layers of Llama, Mistral, Qwen2 and Qwen3 on the CPU kernels.

For log-probs, each part of a layer gets a forward pass of its own, so that adapters and checkpointing work as ever. For
sampling, one call runs a whole layer.
"""

from collections.abc import Callable, Iterable, Mapping
from ctypes import Structure, c_double, c_long, c_void_p
from functools import partial
from typing import Any

from torch import Tensor, nn

from groupwise.model.attention.interface import Attend, Layer
from groupwise.model.kernels.cpu import functions
from groupwise.model.kernels.cpu.attention import DIM_MULTIPLE, MOST_HEADS_A_KEY_HEAD, AttentionShape, PagedAttention
from groupwise.model.kernels.cpu.library import address, call
from groupwise.model.kernels.cpu.products import prepared
from groupwise.model.kernels.linear import plain_linears
from groupwise.model.lora import mergeable_layers, merged_weight
from groupwise.model.overrides import Forwards

_FAMILIES = tuple(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "qwen2", "qwen3"))
_LINEARS = (*(f"self_attn.{each}_proj" for each in "qkvo"), *(f"mlp.{each}_proj" for each in ("gate", "up", "down")))
_NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")

Weights = Mapping[nn.Module, tuple[Tensor, Tensor | None]]  # of linear layers, with their biases


class _Linear(Structure):
    _fields_ = (("weight", c_void_p), ("bias", c_void_p), ("inputs", c_long), ("outputs", c_long))


class _Norm(Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_double))


class _DecoderLayer(Structure):
    _fields_ = (
        ("linears", _Linear * len(_LINEARS)),
        ("norms", _Norm * len(_NORMS)),
        ("attention", AttentionShape),
        ("is_paired", c_long),
    )


def fits(layer: Any) -> bool:
    """Returns whether a decoder layer is one that the kernels compute, with nothing in it patched or replaced."""
    if not all(map(_is_stock, (layer, *layer.children()))):
        return False
    attention, linears = layer.self_attn, {*plain_linears(layer), *mergeable_layers(layer)}
    return (
        attention.config.hidden_act == "silu"
        and attention.head_dim % DIM_MULTIPLE == 0
        and attention.num_key_value_groups <= MOST_HEADS_A_KEY_HEAD
        and all(layer.get_submodule(name) in linears for name in _LINEARS)
        and all(norm is None or _is_stock(norm) for norm in _norms(layer))
    )


def kept_by(layer: Any) -> int:
    """Returns how many values a token keeps in a layer for the backward pass. Norms and SwiGLU are computed again."""
    attention, mlp = layer.self_attn, layer.mlp
    heads = attention.q_proj.out_features + attention.k_proj.out_features
    return 2 * (mlp.hidden_size + mlp.intermediate_size + heads) + heads * hasattr(attention, "q_norm")


def for_scoring(part: nn.Module) -> Forwards:
    """Returns differentiable forward passes for the norms, MLPs and attention modules in `part`."""
    forwards: dict[str, Callable[..., Any]] = {"RMSNorm": _norm, "MLP": _mlp, "Attention": _attention}
    return {
        module: partial(forward, module)
        for module in filter(_is_stock, part.modules())
        for ending, forward in forwards.items()
        if type(module).__name__.endswith(ending)
    }


def linears_for_scoring(part: nn.Module, bf16: bool) -> Forwards:
    """The weights are read at each call, since FSDP all-gathers them only then."""
    return {each: lambda x, of=each: functions.linear(x, of.weight, of.bias, bf16=bf16) for each in plain_linears(part)}


def weights_for_decoding(model: nn.Module, bf16: bool) -> Weights:
    """Returns the linear layers' `prepared` weights. In float32, only one with LoRA merged in is a copy."""
    adapted = mergeable_layers(model)
    inside = {part for layer in adapted for part in layer.modules()}
    weights = {layer: layer.weight for layer in plain_linears(model) if layer not in inside}
    weights |= {layer: merged_weight(layer) for layer in adapted}
    return {layer: (prepared(weight.contiguous(), bf16), layer.bias) for layer, weight in weights.items()}


def for_decoding(layers: Iterable[nn.Module], weights: Weights, bf16: bool) -> Forwards:
    """Returns a forward pass for each layer that can be run whole, which is one without hooks inside it."""
    is_whole = (layer for layer in layers if fits(layer) and not any(map(_has_hooks, [*layer.modules()][1:])))
    return {layer: _whole(layer, weights, bf16) for layer in is_whole}


def _is_stock(module: nn.Module) -> bool:
    """Returns whether a module is transformers' own, which libraries of kernels replace or patch."""
    kind = type(module)
    return kind.__module__ in _FAMILIES and kind.forward.__module__ in _FAMILIES and "forward" not in vars(module)


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _norms(layer: nn.Module) -> list[Any]:
    return list(map(dict(layer.named_modules()).get, _NORMS))


def _settings(attention: Any) -> Layer:
    of_all_layers = attention.config.sliding_window if attention.config.model_type == "mistral" else None
    return Layer(attention.scaling, getattr(attention, "sliding_window", of_all_layers) or None, None, None)


def _norm(module: Any, inputs: Tensor) -> Tensor:
    return functions.rms_norm(inputs, module.weight, float(module.variance_epsilon))


def _mlp(module: Any, inputs: Tensor) -> Tensor:
    return module.down_proj(functions.swiglu(module.gate_proj(inputs), module.up_proj(inputs)))


def _attention(
    module: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], groupwise_attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    tokens, projections = hidden_states.shape[1], (module.q_proj, module.k_proj, module.v_proj)
    query, key, value = (each(hidden_states).view(tokens, -1, module.head_dim) for each in projections)
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    query, key = (functions.rotated(each, *position_embeddings) for each in (query, key))
    attended = groupwise_attend(query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1), _settings(module))
    return module.o_proj(attended.reshape(1, tokens, -1)), None


def _whole(layer: Any, weights: Weights, bf16: bool) -> Callable[..., Tensor]:
    """Returns a forward pass that overwrites its input. It holds addresses in `weights`, which must outlive it."""
    own, dim = list(map(layer.get_submodule, _LINEARS)), layer.self_attn.head_dim
    width, queries, keys, inner = own[0].in_features, own[0].out_features, own[1].out_features, own[4].out_features
    settings, room = _settings(layer.self_attn), max(width, queries, inner) + width + 2 * max(queries + keys, inner)
    described = _DecoderLayer(
        tuple(_Linear(*map(address, weights[each]), each.in_features, each.out_features) for each in own),
        tuple(_Norm(address(norm.weight), norm.variance_epsilon) if norm else _Norm() for norm in _norms(layer)),
        AttentionShape.of(queries // dim, keys // dim, dim, settings),
        bf16,
    )

    def forward(hidden_states: Tensor, *, groupwise_attend: Attend, **given: Any) -> Tensor:
        if not isinstance(step := groupwise_attend, PagedAttention):  # as when it has pictures
            return type(layer).forward(layer, hidden_states, groupwise_attend=step, **given)
        (cos, sin), tokens = given["position_embeddings"], step.pages.tokens
        if not cos.shape == sin.shape == (1, tokens, dim) or hidden_states.shape != (1, tokens, width):
            raise ValueError(f"the CPU kernels cannot take hidden states of {tuple(hidden_states.shape)} here")
        cache = step.next_cache(keys // dim, dim, settings.window)
        call("decoder_layer", described, step.pages, cos, sin, hidden_states, *cache, step.room(tokens * room))
        return hidden_states

    return forward
