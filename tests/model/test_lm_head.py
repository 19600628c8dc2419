from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import linear

from groupwise.engine.startup_check import choose_policy
from groupwise.model.backbone import Speedup
from groupwise.model.head.lm_head import Head
from groupwise.model.kernels import compile as compiling
from groupwise.model.kernels.fused_head import COMPILED
from groupwise.model.kernels.linear import bfloat16_linear
from groupwise.model.policy import Row
from tests.tiny import LargestTensor, tiny_model


def plain_head(layer, hidden, nodes, targets, temperature, scale=1.0, softcap=None):
    logits = layer(hidden)[nodes].to(torch.promote_types(hidden.dtype, torch.float32)) * scale
    logps = ((logits if softcap is None else torch.tanh(logits / softcap) * softcap) / temperature).log_softmax(-1)
    return logps[range(len(nodes)), targets], -(logps.exp() * logps).sum(-1)


def problem(dtype, bias=True, vocabulary=9001):
    """Several tiles, the last one ragged; repeated and unused positions; targets at both ends of the vocabulary."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(8, vocabulary, bias=bias).to(dtype)
    hidden = (10 * torch.randn(400, 8)).to(dtype).requires_grad_()
    nodes, targets = torch.randint(400, (900,)), torch.randint(vocabulary, (900,))
    nodes[:4], targets[:4] = 7, torch.tensor([0, vocabulary - 1, 5, 5])
    return layer, hidden, nodes, targets


@pytest.fixture(params=[None, COMPILED], ids=["eager", "fused"])
def fused(request, monkeypatch):
    """The fused head's arithmetic, without the compiler."""
    monkeypatch.setattr(compiling, "_fused", lambda function: function)
    return request.param


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["logps", "entropies", "both"])
@pytest.mark.parametrize(
    ("bias", "temperature", "finish"),
    [(False, 1.0, {}), (True, 0.6, {"scale": 3.0}), (True, 0.6, {"scale": 0.5, "softcap": 4.0})],
)
def test_values_and_gradients_match_the_plain_head(bias, temperature, finish, used, fused):
    layer, hidden, nodes, targets = problem(torch.float64, bias)
    upstream = torch.randn(2, len(nodes), dtype=torch.float64)
    got = Head(layer, **finish).logprobs(hidden, nodes, targets, temperature, fused=fused)
    want = plain_head(layer, hidden, nodes, targets, temperature, **finish)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-11)
    gradients = [
        torch.autograd.grad(sum(outputs[k] @ upstream[k] for k in used), [hidden, *layer.parameters()])
        for outputs in (got, want)
    ]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-9)


def test_with_products_in_bfloat16_the_softmax_and_the_gradients_sums_are_in_float32(fused):
    layer, hidden, nodes, targets = problem(torch.float32)
    got = Head(layer).logprobs(hidden, nodes, targets, 0.7, bfloat16_linear, fused=fused)
    want = plain_head(lambda x: bfloat16_linear(x, *layer.parameters()), hidden, nodes, targets, 0.7)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)
    gradients = (torch.autograd.grad(logps.sum(), [hidden, *layer.parameters()]) for logps, _ in (got, want))
    for ours, plain in zip(*gradients, strict=True):
        assert ours.dtype == torch.float32
        assert (ours - plain).norm() < 2**-7 * plain.norm()


def widening_linear(inputs, weight, bias=None):
    return linear(inputs.float(), weight.float(), None if bias is None else bias.float())


@pytest.mark.parametrize("product", [bfloat16_linear, widening_linear])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_frozen_bfloat16_head_sums_in_float32_and_is_never_copied_whole(dtype, product, fused):
    torch.manual_seed(0)
    layer = torch.nn.Linear(512, 5000, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    hidden, nodes, targets = torch.randn(4, 512).to(dtype).requires_grad_(), torch.arange(4), torch.randint(5000, (4,))
    with LargestTensor() as largest:
        got = Head(layer).logprobs(hidden, nodes, targets, 0.7, product, fused=fused)
        (gradient,) = torch.autograd.grad(sum(got).sum(), hidden)
    want = plain_head(partial(product, weight=layer.weight), hidden, nodes, targets, 0.7)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)
    (plain,) = torch.autograd.grad(sum(want).sum(), hidden)
    assert (gradient - plain).norm() < 2**-6 * plain.norm()
    assert largest.elements < layer.weight.numel() / 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("softcap", [None, 4.0])
def test_each_pass_is_compiled_whole_and_once_for_every_shape_and_temperature(monkeypatch, backend, softcap):
    counter, compile = CompileCounterWithBackend(backend), torch.compile

    def counted(function, dynamic, options):
        compiled = compile(function, backend=counter, dynamic=dynamic, fullgraph=True)
        return torch._inductor.config.patch(options)(compiled)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", counted)
    monkeypatch.setattr(compiling, "_fused", cache(compiling._fused.__wrapped__))
    # A square tile first, and last a tile of one row and one of one column.
    for positions, vocabulary, temperature, used in [
        (20, 20, 1.0, 1), (900, 9001, 0.6, 2), (7, 300, 1.3, 1), (1, 300, 1.0, 2), (4096, 257, 1.0, 2)
    ]:  # fmt: skip
        layer, _, _, _ = problem(torch.float32, vocabulary=vocabulary)
        hidden, nodes = torch.randn(positions, 8, requires_grad=True), torch.arange(positions)
        pairs = hidden, nodes, torch.randint(vocabulary, (positions,)), temperature
        head, want = Head(layer, 2.0, softcap), plain_head(layer, *pairs, 2.0, softcap)
        with torch.no_grad():
            torch.testing.assert_close(head.logprobs(*pairs, fused=COMPILED), want, rtol=0, atol=1e-4)
        gradients = (
            torch.autograd.grad(sum(outputs[:used]).sum(), [hidden, *layer.parameters()])
            for outputs in (head.logprobs(*pairs, fused=COMPILED), want)
        )
        for ours, plain in zip(*gradients, strict=True):
            assert (ours - plain).norm() < 1e-4 * plain.norm()
    assert counter.frame_count == 2


@pytest.mark.parametrize(
    ("device", "speedups", "is_fused"),
    [("meta", (Speedup.COMPILE,), True), ("meta", (), False), ("cpu", (Speedup.COMPILE,), False)],
)
def test_a_compiled_policy_fuses_its_head_on_an_accelerator(monkeypatch, device, speedups, is_fused):
    policy, calls = replace(choose_policy(tiny_model()), speedups=speedups), []
    policy.model.to(device)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it knows no meta device
    monkeypatch.setattr(compiling, "_compiled", lambda function: function)
    monkeypatch.setattr(compiling, "_fused", lambda function: calls.append(function) or function)
    policy.logprobs([Row((1, 2, 3), (4, 5))], 1.0)[0].sum().backward()
    assert len(calls) == 2 * is_fused


def test_a_frozen_head_still_passes_the_gradient_on():
    layer, hidden, nodes, targets = problem(torch.float64)
    layer.requires_grad_(False)
    results = Head(layer).logprobs(hidden, nodes, targets, 1.0), plain_head(layer, hidden, nodes, targets, 1.0)
    torch.testing.assert_close(*(torch.autograd.grad(logps.sum(), hidden) for logps, _ in results))


def test_with_a_large_vocabulary_nothing_of_tokens_by_vocabulary_is_made_or_kept():
    model = tiny_model(vocab_size=150_000, hidden_size=16, num_hidden_layers=1)
    policy, rows = choose_policy(model), [Row((1, 2, 3), tuple(range(n, n + 300))) for n in (0, 1000)]
    kept = []
    with LargestTensor() as largest:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            logps, entropies = policy.logprobs(rows, 0.8)
        (logps + entropies).sum().backward()
    assert largest.elements == model.lm_head.weight.numel()  # its gradient; tokens x vocabulary is 37 times that
    assert sum(kept) < 2 * model.lm_head.weight.numel()
