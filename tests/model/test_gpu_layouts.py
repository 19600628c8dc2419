"""What the GPU path computes, checked on a CPU: FlexAttention's masks, and decoding steps that can be replayed."""

from dataclasses import replace
from random import Random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import flex_attention as library

from groupwise.engine import cuda_graph
from groupwise.engine.speedups import with_speedups
from groupwise.engine.startup_check import choose_policy
from groupwise.model.attention import block, flex
from groupwise.model.attention.interface import Layer, partial_attention
from groupwise.model.backbone import Speedup
from groupwise.model.policy import Row
from groupwise.model.prefix_tree import PrefixTree
from tests.engine import test_sampler as sampling
from tests.model import test_scoring as scoring
from tests.model.test_prefix_tree import long_sequences, paths_in_view
from tests.tiers import cases
from tests.tiny import EOS, ON_THE_TREE, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture
def unfused_flex(monkeypatch):
    """torch's reference implementation. It has a backward pass, which its check of the device would refuse."""
    calls = []
    monkeypatch.setattr(library, "_validate_device", lambda *_: None)
    monkeypatch.setattr(flex, "_fused", lambda: calls.append(1) or flex._attend)
    torch.compiler.reset()
    return calls


@pytest.fixture
def traced_graphs(monkeypatch):
    """As in a CUDA graph, a trace fixes the operations, their shapes, and the addresses and numbers that they use.

    Tracing raises if the step reads a tensor's value on the host.
    """
    counts = {"recorded": 0, "replayed": 0}

    def record(run, _device):
        counts["recorded"] += 1
        trace = make_fx(lambda: run())()

        def again():
            counts["replayed"] += 1
            with torch.autocast("cpu", enabled=False):  # its casts are in the trace already
                return trace()

        return again

    monkeypatch.setattr(cuda_graph, "record", record)
    return counts


def pairs_in(counts, columns):
    listed = torch.arange(columns.shape[-1]) < counts[0, 0, :, None]
    tiles = torch.zeros_like(listed).scatter(1, columns[0, 0].long(), listed)
    return tiles.repeat_interleave(128, 0).repeat_interleave(128, 1)


@pytest.mark.parametrize("window", [None, 1, 50, 129, 256, 300])
@pytest.mark.parametrize("seed", range(3))
def test_the_tiles_that_a_kernel_visits_give_each_node_its_own_path(seed, window):
    tree = PrefixTree.of(long_sequences(Random(seed)))
    mask = flex.block_mask(tree, window, torch.device("cpu"))
    nodes = torch.arange(mask.shape[-1])
    expected = torch.eye(len(nodes), dtype=torch.bool)
    expected[: len(tree), : len(tree)] = paths_in_view(tree, window)

    by_rule = mask.mask_mod(0, 0, nodes[:, None], nodes)
    partial, whole = (
        pairs_in(mask.kv_num_blocks, mask.kv_indices),
        pairs_in(mask.full_kv_num_blocks, mask.full_kv_indices),
    )
    assert torch.equal(whole | partial & by_rule, expected)
    assert not (whole & partial).any()
    assert (whole | partial).float().mean() < 0.35
    assert whole.any() == (window is None or window >= 256)


@pytest.mark.parametrize("kind", ON_THE_TREE)
def test_one_flex_call_a_layer_gives_the_plain_log_probs_and_gradients(unfused_flex, kind):
    policy = replace(choose_policy(tiny_model(kind)), speedups=(Speedup.FLEX,))
    scoring.assert_matches_plain_twin(policy, scoring.branching_rows())
    assert len(unfused_flex) == len(policy.layers)


def test_the_flex_call_is_traced_whole_and_serves_every_later_tree(unfused_flex, monkeypatch):
    """All of the compiler but its last stage, which writes the GPU's kernels."""
    backend = CompileCounterWithBackend("aot_eager")
    traced = torch.compile(flex._attend, backend=backend, fullgraph=True)
    monkeypatch.setattr(flex, "_fused", lambda: traced)
    policy, failures = with_speedups(choose_policy(tiny_model("gemma2")), [Speedup.FLEX], 512)
    at_start_up = backend.frame_count
    for leaves in (3, 9):
        rows = [Row((leaf,) * 60, (1, 2, 3)) for leaf in range(leaves)]
        scoring.assert_matches_plain_twin(policy, rows)
    assert (failures, backend.frame_count) == ({}, at_start_up)


def test_without_flex_an_accelerator_also_makes_one_call_for_a_micro_batch(monkeypatch):
    tree = PrefixTree.of([(first,) * 256 for first in range(8)])
    assert len(block.BlockAttention(tree, torch.device("meta"))._blocks) == 1
    monkeypatch.setattr(block, "_CPU_BLOCK", block._ACCELERATOR_BLOCK)
    scoring.assert_matches_plain_twin(choose_policy(tiny_model("mistral")), scoring.branching_rows())


@pytest.mark.parametrize("kind", sorted(set(ON_THE_TREE) - {"gpt_oss"}))
def test_replayed_steps_give_the_plain_tokens_and_log_probs(traced_graphs, kind):
    model, stops = tiny_model(kind, pad_token_id=None), (6, 7, 8)  # GPT-2 would look for it in its input, on the host
    policy = replace(choose_policy(model), speedups=(Speedup.GRAPHS,))
    groups = sampling.sample(sampling.sampler_of(policy), stop_token_ids=stops)
    sampling.assert_matches_plain_twin(policy, groups, {EOS, *stops})
    assert traced_graphs["replayed"] > 3 * traced_graphs["recorded"] > 0


def test_a_long_completion_is_recorded_again_only_when_its_length_doubles(traced_graphs):
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda _m, _i, logits: logits.index_fill(-1, torch.tensor(EOS), -1e4))
    plain = replace(choose_policy(tiny_model()), model=model)
    plain.head = replace(plain.head, layer=model.lm_head)
    got, want = (
        sampling.token_ids(sampling.sample(sampling.sampler_of(policy), size=2, max_new_tokens=300))
        for policy in (replace(plain, speedups=(Speedup.GRAPHS,)), plain)
    )
    assert got == want
    assert traced_graphs == {"recorded": 3, "replayed": 299 - 3}


def test_attention_scores_are_not_rounded_to_bfloat16():
    query, key, value = torch.randn(3, 2, 2, 8, 64, generator=torch.Generator().manual_seed(0))
    inputs, layer = (
        [x.bfloat16() for x in (query + 4, key + 4, value)],
        Layer(0.125, None, None, None),
    )  # scores near 128
    with torch.autocast("cpu", torch.bfloat16):
        got, _ = partial_attention(*inputs, torch.zeros(1), layer)
    want = torch.nn.functional.scaled_dot_product_attention(*(x.double() for x in inputs))
    assert (got - want).norm() < 0.01 * want.norm()


def test_a_step_waits_for_the_device_once(monkeypatch):
    """On the meta device tensors have no values, so any other read raises, and so does a tensor left on the CPU."""
    policy, reads, tolist = choose_policy(tiny_model()), [], torch.Tensor.tolist

    def read(tensor):
        reads.append(tensor.is_meta)
        return tolist(torch.full(tensor.shape, 9.0) if tensor.is_meta else tensor)

    policy.model.to("meta")
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())  # it knows no meta device
    monkeypatch.setattr(torch.Tensor, "tolist", read)
    sampling.sample(sampling.sampler_of(policy), top_k=9, top_p=0.9, min_p=0.1, repetition_penalty=2, max_new_tokens=6)
    assert sum(reads) == 6


@pytest.mark.parametrize("bf16", cases([False, True], quick=[True]))
def test_the_start_up_check_passes_both(unfused_flex, traced_graphs, bf16):
    wanted = [Speedup.FLEX, Speedup.GRAPHS]
    policy, failures = with_speedups(replace(choose_policy(tiny_model()), bf16=bf16), wanted, 512)
    assert (list(policy.speedups), failures) == (wanted, {})
    assert unfused_flex and traced_graphs["replayed"]


@pytest.mark.parametrize("bf16", cases([False, True], quick=[True]))
def test_the_start_up_check_catches_a_mask_that_lets_branches_see_each_other(unfused_flex, monkeypatch, bf16):
    def causal(tree, *rest):
        return right(replace(tree, ends=torch.full_like(tree.ends, len(tree))), *rest)

    right = flex.block_mask
    monkeypatch.setattr(flex, "block_mask", causal)
    policy, failures = with_speedups(replace(choose_policy(tiny_model()), bf16=bf16), [Speedup.FLEX], 512)
    assert policy.speedups == ()
    assert "log-probs are off" in failures[Speedup.FLEX]


@pytest.mark.parametrize("bf16", [False, True])
def test_the_start_up_check_catches_a_graph_that_ignores_its_inputs(monkeypatch, bf16):
    monkeypatch.setattr(cuda_graph, "record", lambda run, _device: run().clone)
    _, failures = with_speedups(replace(choose_policy(tiny_model()), bf16=bf16), [Speedup.GRAPHS], 512)
    assert "logits in decoding are off" in failures[Speedup.GRAPHS]


def test_a_model_whose_step_waits_for_the_host_decodes_without_graphs(traced_graphs):
    model = tiny_model()
    model.model.norm.register_forward_hook(lambda _m, _i, output: output * bool(output.isfinite().all()))
    policy, failures = with_speedups(choose_policy(model), [Speedup.GRAPHS], 512)
    assert policy.speedups == ()
    assert "it raised" in failures[Speedup.GRAPHS]
