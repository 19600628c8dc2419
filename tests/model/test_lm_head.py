import pytest
import torch

from groupwise.engine.startup_check import choose_policy
from groupwise.model.kernels.linear import bfloat16_linear
from groupwise.model.lm_head import Head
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


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["logps", "entropies", "both"])
@pytest.mark.parametrize(
    ("bias", "temperature", "finish"),
    [(False, 1.0, {}), (True, 0.6, {"scale": 3.0}), (True, 0.6, {"scale": 0.5, "softcap": 4.0})],
)
def test_values_and_gradients_match_the_plain_head(bias, temperature, finish, used):
    layer, hidden, nodes, targets = problem(torch.float64, bias)
    upstream = torch.randn(2, len(nodes), dtype=torch.float64)
    got = Head(layer, **finish).logprobs(hidden, nodes, targets, temperature)
    want = plain_head(layer, hidden, nodes, targets, temperature, **finish)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-11)
    gradients = [
        torch.autograd.grad(sum(outputs[k] @ upstream[k] for k in used), [hidden, *layer.parameters()])
        for outputs in (got, want)
    ]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-9)


def test_with_products_in_bfloat16_the_softmax_and_the_gradients_sums_are_in_float32():
    layer, hidden, nodes, targets = problem(torch.float32)
    got = Head(layer).logprobs(hidden, nodes, targets, 0.7, bfloat16_linear)
    want = plain_head(lambda x: bfloat16_linear(x, *layer.parameters()), hidden, nodes, targets, 0.7)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)
    gradients = (torch.autograd.grad(logps.sum(), [hidden, *layer.parameters()]) for logps, _ in (got, want))
    for ours, plain in zip(*gradients, strict=True):
        assert ours.dtype == torch.float32
        assert (ours - plain).norm() < 2**-7 * plain.norm()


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
