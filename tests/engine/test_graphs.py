"""The decoding step as a GPU runs it, checked on a CPU: captured once, replayed on new inputs, and seldom read."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from groupwise import GroupwiseWarning, TrainConfig
from groupwise.engine import model_runner
from groupwise.engine.attention import with_sinks
from groupwise.engine.builtin import EngineOptions
from groupwise.engine.speedups import with_speedups
from groupwise.engine.startup_check import choose_policy
from groupwise.model.attention.interface import bias, partial_attention
from groupwise.model.backbone import Speedup
from groupwise.model.kernels import experts
from groupwise.model.overrides import overridden
from groupwise.trainer import models
from groupwise.types import rollouts_of
from tests.engine.test_sampler import FILTERS, assert_matches_plain_twin, sample, sampler_of, token_ids
from tests.tiny import EOS, ON_THE_TREE, tiny_model

GPU_PATH = Speedup.KERNEL, Speedup.GRAPHS


def over_whole_tables(cache, layout, _splits, query, key, value, layer):
    """In place of the kernel, which Triton's interpreter runs too slowly for these tests."""
    cache.write(layout.places, key, value)
    at = torch.arange(layout.tables.shape[1] * layout.page_size, device=query.device)
    places = layout.tables[layout.sequences][:, at // layout.page_size] * layout.page_size + at % layout.page_size
    back = layout.positions[:, None] - at
    mask = bias(((back >= 0) & (back < (layer.window or len(at))))[:, None, None], query.dtype)
    rows = query.transpose(0, 1).unflatten(1, (len(key), -1))
    output, mass = partial_attention(rows, *(each[places].transpose(1, 2) for each in cache), mask, layer)
    return with_sinks(output.flatten(1, 2), mass.flatten(1, 2), layer).to(value.dtype)


def trace_graphs(set_attribute):
    """As in a CUDA graph, a trace fixes the operations, their shapes, and the addresses and numbers that they use.

    Tracing raises if the step reads a tensor's value on the host.
    """
    counts = {"recorded": 0, "replayed": 0}

    def record(step):
        counts["recorded"] += 1
        trace = make_fx(lambda: step())()

        def again():
            counts["replayed"] += 1
            with torch.autocast("cpu", enabled=False):  # its casts are in the trace already
                trace()

        return again

    set_attribute(model_runner, "GraphRecorder", lambda *_, **__: record)
    return counts


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr(model_runner, "attend_in_triton", over_whole_tables)
    return trace_graphs(monkeypatch.setattr)


def gpu_sampler(model, **limits):
    policy = replace(choose_policy(model), speedups=GPU_PATH)
    return policy, sampler_of(policy, None, EngineOptions(repeats=4), **limits)


@pytest.mark.parametrize("kind", [*ON_THE_TREE, "qwen3_moe"])
def test_replayed_steps_give_the_plain_tokens_and_log_probs(graphs, kind):
    model, stops = tiny_model(kind, pad_token_id=None), (6, 7, 8)  # GPT-2 would look for it in its input, on the host
    policy, sampler = gpu_sampler(model)
    groups = sample(sampler, stop_token_ids=stops)
    assert_matches_plain_twin(policy, groups, {EOS, *stops})
    assert graphs["replayed"] > 3 * graphs["recorded"] > 0
    plain = sample(sampler_of(choose_policy(model)), stop_token_ids=stops)
    assert [each.routes for each in rollouts_of(groups)] == [each.routes for each in rollouts_of(plain)]


def test_graphs_depend_on_the_row_count_alone_and_hold_the_draw(graphs):
    settings = FILTERS[-1] | {"max_new_tokens": 150}
    policy, sampler = gpu_sampler(tiny_model(), kv_cache_tokens=400)
    got = token_ids(sample(sampler, **settings))
    assert got == token_ids(sample(sampler_of(replace(policy, speedups=())), **settings))
    assert graphs["recorded"] <= 3 < 100 < graphs["replayed"]  # for 16, 8 and 4 rows


def test_the_host_reads_the_device_once_in_sixteen_steps(monkeypatch):
    """On the meta device tensors have no values, so any other read raises, and so does a tensor left on the CPU."""
    policy, reads = choose_policy(tiny_model()), []
    policy.model.to("meta")
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())  # it knows no meta device
    monkeypatch.setattr(model_runner, "read", lambda results: reads.append(len(results)) or np.full(results.shape, 9.0))
    sample(
        sampler_of(policy, None, EngineOptions(repeats=16)), max_new_tokens=33, filter_correction=False, **FILTERS[-1]
    )
    assert reads == [1, 16, 16]


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_without_host_reads_equal_the_models_own(kind, rows):
    model, tokens = tiny_model(kind, num_local_experts=6), torch.arange(6, 6 + rows)[None]
    want = model(tokens).logits
    with overridden(forwards := experts.experts_without_host_reads(model)):
        torch.testing.assert_close(model(tokens).logits, want)
    assert len(forwards) == 2


@pytest.mark.parametrize("bf16", [False, True])
def test_the_start_up_check_passes_graphs_but_not_one_that_does_nothing(graphs, monkeypatch, bf16):
    plain = replace(choose_policy(tiny_model()), bf16=bf16)
    policy, failures = with_speedups(plain, [*GPU_PATH], 512)
    assert (policy.speedups, failures) == (GPU_PATH, {})
    assert graphs["recorded"] > 2

    def only_once(step):
        done = []
        return lambda: done or done.append(step())

    monkeypatch.setattr(model_runner, "GraphRecorder", lambda *_, **__: only_once)
    assert with_speedups(plain, [*GPU_PATH], 512)[1].keys() == {Speedup.GRAPHS}


def test_a_model_whose_step_waits_for_the_host_decodes_without_graphs(graphs):
    model = tiny_model()
    model.model.norm.register_forward_hook(lambda _m, _i, output: output * bool(output.isfinite().all()))
    policy, failures = with_speedups(choose_policy(model), [*GPU_PATH], 512)
    assert policy.speedups == (Speedup.KERNEL,)
    assert "it raised" in failures[Speedup.GRAPHS]


def test_a_kernel_that_differs_from_its_twin_is_left_out_with_a_warning(graphs, monkeypatch):
    def ignoring_windows(*arguments):
        return over_whole_tables(*arguments[:-1], replace(arguments[-1], window=None))

    monkeypatch.setattr(model_runner, "attend_in_triton", ignoring_windows)
    monkeypatch.setattr(models, "available_speedups", lambda _: [*GPU_PATH])
    monkeypatch.setattr(models, "suits_the_cpu_kernels", lambda _: False)
    with pytest.warns(GroupwiseWarning, match="attention in plain torch.*logits in decoding are off"):
        policy = models.policy_with_speedups(choose_policy(tiny_model("mistral")), TrainConfig(), 512, print)
    assert policy.speedups == ()
