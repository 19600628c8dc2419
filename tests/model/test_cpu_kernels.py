"""The CPU kernels against plain torch, on values and gradients, and which runs use them."""

import math
import os
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import linear, rms_norm, silu

from groupwise import GroupwiseError, Objective
from groupwise.engine.sampler import draw, draw_on_cpu_kernels
from groupwise.engine.sampling_params import SamplingParams
from groupwise.engine.speedups import suits_the_cpu_kernels, with_speedups
from groupwise.engine.startup_check import choose_policy
from groupwise.model.attention.block import BlockAttention
from groupwise.model.attention.interface import Layer
from groupwise.model.backbone import Speedup
from groupwise.model.head.lm_head import Head
from groupwise.model.kernels.cpu import functions, library
from groupwise.model.kernels.cpu.attention import PagedAttention, TreeAttention
from groupwise.model.kernels.cpu.head import WITHOUT_A_SOFT_CAP
from groupwise.model.kernels.cpu.products import product
from groupwise.model.memory import TokenBudget
from groupwise.model.policy import Row
from groupwise.model.precision import Precision
from groupwise.model.prefix_tree import PrefixTree
from groupwise.model.sizes import ModelSizes
from tests.engine import test_sampler as sampling
from tests.engine.test_speedups import assert_matches_plain_twins
from tests.model import test_scoring as scoring
from tests.shared import ROOT
from tests.tiny import tiny_model, tiny_trainer, weights

pytestmark = pytest.mark.skipif(not library.is_supported(), reason="the kernels need Linux, and AVX2 or AVX-512")
needs_bfloat16 = pytest.mark.skipif(not library.has_bfloat16(), reason="it needs avx512_bf16 without AMX")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)


@pytest.fixture(params=[1, 3, 4], scope="module")
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def randn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def assert_same(ours, plain, *inputs):
    """Compares a function with its twin in float64, on its result and on each input's gradient."""
    results = []
    for function, dtype in ((ours, torch.float32), (plain, torch.float64)):
        leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
        result = function(*leaves)
        pull = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
        results.append([result, *torch.autograd.grad(result, leaves, pull)])
    for got, want in zip(*results, strict=True):
        torch.testing.assert_close(got.double(), want, rtol=0, atol=2e-5 * max(float(want.detach().abs().max()), 1))


@seeded
@given(*[st.integers(1, 70) | st.integers(90, 900)] * 3, st.booleans())
def test_products_of_any_size(threads, rows, depth, width, is_transposed):
    inputs, weight, bias = randn((rows, depth), (width, depth), width)
    inputs = inputs.T.contiguous().T if is_transposed else inputs
    assert_same(functions.linear, linear, inputs, weight, bias)
    total = product(inputs, weight, added_to=torch.ones(rows, width))
    torch.testing.assert_close(total, 1 + inputs @ weight.T, rtol=0, atol=1e-3)


@needs_bfloat16
@seeded
@given(*[st.integers(1, 70) | st.integers(90, 900)] * 3, st.booleans(), st.booleans())
def test_in_bfloat16_a_product_is_that_of_the_rounded_factors(threads, rows, depth, width, turn_inputs, turn_weight):
    inputs, weight, bias = randn((rows, depth), (width, depth), width)
    inputs, weight = (x.T.contiguous().T if turn else x for x, turn in ((inputs, turn_inputs), (weight, turn_weight)))
    want = linear(inputs.bfloat16().float(), weight.bfloat16().float(), bias)
    torch.testing.assert_close(product(inputs, weight, bias, bf16=True), want, rtol=0, atol=1e-3)
    inputs[0, 0] = torch.nan
    assert product(inputs, weight, bf16=True)[0].isnan().all()


@needs_bfloat16
def test_a_run_in_bfloat16_is_near_one_in_float32_and_corrects_for_its_sampler(monkeypatch):
    monkeypatch.setattr(library, "has_bfloat16", lambda: True)
    narrow, exact = tiny_trainer(bf16=True), tiny_trainer()
    assert narrow._run.models.parallel.policy.is_on_cpu_kernels and narrow.objective.sampler_correction_mode
    groups, gradients = narrow.sample(), []
    for trainer in (narrow, exact):
        metrics = trainer.forward_backward(trainer.prepare(groups, trainer.score(groups)))
        gradients.append(torch.cat([each.grad.flatten() for each in trainer.model.parameters()]))
    assert 1e-4 < metrics["sampling/sampling_logp_difference/mean"] < 0.03
    assert 1e-4 < (gradients[0] - gradients[1]).norm() / gradients[1].norm() < 0.1


@needs_bfloat16
@pytest.mark.parametrize("checkpointing", [False, True])
def test_in_bfloat16_the_reference_is_held_rounded_and_equals_the_start(monkeypatch, checkpointing):
    monkeypatch.setattr(library, "has_bfloat16", lambda: True)
    options = {"objective": Objective.preset("grpo", beta=0.1), "gradient_checkpointing": checkpointing}
    trainer = tiny_trainer(tiny_model("qwen2"), bf16=True, steps=2, **options)
    reference, (first, second) = trainer._run.models.reference, trainer.train()
    assert reference.is_on_cpu_kernels and reference.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    assert first["kl"] == 0 < second["kl"]


@seeded
@given(st.integers(1, 300), st.integers(1, 100), st.sampled_from([1, 200]))
def test_norms_activations_and_rotations(threads, rows, width, size):
    x, y, weight, after, heads, angles = randn(
        *[(rows, width)] * 2, width, (5, width), (rows, 3, 2 * width), (rows, width)
    )
    assert_same(
        lambda x, w, a: functions.linear(functions.rms_norm(x, w, 1e-2), a, None),
        lambda x, w, a: linear(rms_norm(x, [width], w, 1e-2), a),
        *(x * size, weight, after),
    )
    assert_same(
        lambda x, y, a: functions.linear(functions.swiglu(x, y), a, None),
        lambda x, y, a: linear(silu(x) * y, a),
        *(x * size, y, after),
    )
    cos, sin = angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)
    assert_same(
        lambda x: functions.rotated(x, cos, sin),
        lambda x: x * cos[:, None] + torch.cat([-x[..., width:], x[..., :width]], 2) * sin[:, None],
        heads,
    )


@seeded
@given(
    st.integers(0, 999),
    st.sampled_from([(1, 1), (3, 3), (7, 2), (24, 1)]),
    st.sampled_from([8, 24, 64, 128]),
    st.sampled_from([None, 1, 5, 70]),
    st.sampled_from([0.2, 3.0]),
)
def test_attention_on_any_tree(threads, seed, groups, dim, window, scale):
    random, sequences = Random(seed), [()]
    for _ in range(random.randint(1, 6)):
        start = random.choice(sequences)
        sequences.append(
            start[: random.randint(0, len(start))] + tuple(random.choices(range(9), k=random.randint(1, 90)))
        )
    tree, layer, (group, key_heads) = PrefixTree.of(sequences[1:]), Layer(scale / dim**0.5, window, None, None), groups
    ours, plain = TreeAttention(tree), BlockAttention(tree, torch.device("cpu"))
    inputs = randn((group * key_heads, len(tree), dim), *[(key_heads, len(tree), dim)] * 2)
    assert_same(lambda *each: ours(*each, layer), lambda *each: plain(*each, layer), *inputs)


@pytest.mark.parametrize(("size", "temperature"), [(1, 1.0), (30, 0.7)])
def test_the_head_over_several_tiles(monkeypatch, size, temperature):
    monkeypatch.setattr("groupwise.model.head.lm_head._CPU_TILE_ELEMENTS", 1)
    nodes, targets = torch.tensor([0, 0, 1, 2, 4]), torch.tensor([0, 255, 256, 700, 602])

    def scores(hidden, weight, **kernels):
        layer = torch.nn.Linear(1, 1, bias=False)
        del layer.weight
        layer.weight = weight
        return torch.stack(Head(layer, scale=0.5).logprobs(hidden * size, nodes, targets, temperature, **kernels))

    kernels = {"product": product, "fused": WITHOUT_A_SOFT_CAP}
    assert_same(lambda *each: scores(*each, **kernels), scores, *randn((5, 9), (701, 9)))


@seeded
@given(
    st.integers(0, 999),
    st.sampled_from([(1, 1), (3, 3), (7, 2), (12, 1)]),
    st.sampled_from([8, 16, 64]),
    st.sampled_from([None, 5, 70]),
)
def test_attention_on_pages_that_some_sequences_share(threads, seed, groups, dim, window):
    random, (group, key_heads), size, width = Random(seed), groups, 8, 20
    tables = torch.arange(1, 1 + random.randint(1, 9) * width).view(-1, width)
    for row in range(1, len(tables)):
        shared = random.choice([0, 1, 5])
        tables[row, :shared] = tables[random.randrange(row), :shared]
    starts, counts = ([random.choice(among) for _ in tables] for among in (range(40, 130), [1, 1, 1, 20]))
    sequences = torch.arange(len(tables)).repeat_interleave(torch.tensor(counts))
    positions = torch.cat([start + torch.arange(count) for start, count in zip(starts, counts, strict=True)])
    every_place = (tables[..., None] * size + torch.arange(size)).flatten(1)
    pool, new = (int(every_place.max()) + 1, key_heads, dim), (key_heads, len(positions), dim)
    keys, values, query, key, value = randn(pool, pool, (group * key_heads, *new[1:]), new, new)

    places = every_place[sequences, positions]
    attend = PagedAttention(tables, sequences, positions, places, size, lambda *_: (keys, values))
    got = attend(query, key, value, Layer(0.4, window, None, None))

    for token, (sequence, position) in enumerate(zip(sequences, positions, strict=True)):
        seen = every_place[sequence, : position + 1][-(window or size * width) :]
        own_keys, own_values = (each[seen].repeat_interleave(group, 1) for each in (keys, values))
        scores = torch.einsum("hd,khd->kh", query[:, token], own_keys) * 0.4
        torch.testing.assert_close(got[token], (scores.softmax(0)[..., None] * own_values).sum(0), rtol=0, atol=2e-5)


@seeded
@given(st.integers(3, 40) | st.integers(250, 1100), st.sampled_from([1, 0.3, 2.5]), st.booleans(), st.booleans())
def test_the_draw(threads, vocabulary, temperature, bans, masks):
    logits, params = 3 * randn((60, vocabulary))[0], SamplingParams(temperature=temperature)
    logits[:, 1::3] -= torch.inf if masks else 0
    draws = torch.rand(60, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    draws[0], banned = 0, torch.tensor([0]) if bans else None
    ours, plain = (each(logits, draws, params, banned) for each in (draw_on_cpu_kernels, draw))
    assert ours.tokens.tolist() == plain.tokens.tolist()
    torch.testing.assert_close(ours.logps, plain.logps, rtol=1e-5, atol=2e-5)

    last = draw_on_cpu_kernels(logits, torch.full_like(draws, math.nextafter(1, 0)), params, banned)
    assert last.logps.isfinite().all()
    logits[0, -1], logits[1, 2], logits[2] = torch.nan, torch.inf, -torch.inf
    broken = draw_on_cpu_kernels(logits, draws, params, banned)
    assert broken.logps.isnan().tolist() == [True] * 3 + [False] * 57 and broken.tokens.max() < vocabulary


def on_the_kernels(model):
    policy = choose_policy(model)
    assert suits_the_cpu_kernels(policy)
    policy, failures = with_speedups(policy, [Speedup.CPU_KERNELS], 512)
    assert failures == {}
    return policy


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "num_key_value_heads": 4}),
        ("mistral", {"sliding_window": 11}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1}),
        ("qwen3", {"num_key_value_heads": 1}),
    ],
)
def test_whole_models(threads, kind, changes):
    model = tiny_model(kind, **changes)
    for name, parameter in model.named_parameters():  # which begin as zeros and ones
        parameter.data += 0.3 * randn(parameter.shape)[0] * ("norm" in name or "bias" in name)
    assert_matches_plain_twins(on_the_kernels(model))


def test_hooks_still_run():
    model = tiny_model()
    model.model.layers[0].self_attn.k_proj.register_forward_pre_hook(lambda _layer, inputs: 2 * inputs[0])
    model.model.layers[1].input_layernorm.register_forward_hook(lambda _layer, _inputs, output: output.add_(1))
    model.model.layers[1].mlp.register_forward_hook(lambda _layer, _inputs, output: -output)
    assert_matches_plain_twins(on_the_kernels(model))


@pytest.mark.parametrize("options", [{}, {"peft_config": {"r": 2, "target_modules": "all-linear"}}])
def test_a_run_equals_one_without_them(monkeypatch, options):
    options |= {"objective": Objective.preset("grpo", beta=0.1), "token_budget": 20, "learning_rate": 1e-3}
    (fast := tiny_trainer(**options)).train()
    monkeypatch.setattr(library, "is_supported", lambda: False)
    (plain := tiny_trainer(**options)).train()
    speedups = [each._run.models.parallel.policy.speedups for each in (fast, plain)]
    assert speedups[0] == (Speedup.CPU_KERNELS,) and Speedup.CPU_KERNELS not in speedups[1]
    assert [step["grad_norm"] for step in fast.history] == pytest.approx([s["grad_norm"] for s in plain.history], 1e-4)
    torch.testing.assert_close(weights(fast.model), weights(plain.model), rtol=0, atol=1e-4)


def test_a_micro_batch_keeps_what_the_budget_expects():
    policy, kept = on_the_kernels(model := tiny_model("qwen3", num_hidden_layers=12)), {}
    rows, weights = scoring.branching_rows(), {each.untyped_storage().data_ptr() for each in model.parameters()}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = policy.logprobs(rows, 1.0)
    a_token = ModelSizes.of(model).activations(Precision(), on_the_tree=True, on_cpu_kernels=True)[0]
    used = sum(size for address, size in kept.items() if address not in weights)
    assert result and 0.8 < used / (a_token * policy.computed_tokens(rows)) < 1


def test_a_large_budget_is_used_only_where_it_spares_tokens():
    budget = TokenBudget(on_the_kernels(tiny_model()), 4000)
    for prompt, parts in ((10, 3), (1000, 1)):
        rows = [Row((1,) * prompt, (number,) * 100) for number in range(2, 30)]
        assert len(budget.micro_batches(rows, None)) == parts


@pytest.mark.parametrize(("rows", "outputs"), [(0, 8), (200, 0)])
def test_a_product_can_be_empty(rows, outputs):
    assert functions.linear(torch.ones(rows, 8), torch.ones(outputs, 8), None).shape == (rows, outputs)


def test_groups_that_share_nothing_do_not_share_a_large_micro_batch():
    budget = TokenBudget(on_the_kernels(tiny_model()), 4000)
    rows = [Row((prompt,) * 700, (number,) * 100) for prompt in (1, 2) for number in range(3, 11)]
    assert [sorted(part.rows) for part in budget.micro_batches(rows, None)] == [[*range(8)], [*range(8, 16)]]


def test_logits_that_are_not_finite_end_the_sampling():
    trainer = tiny_trainer()
    trainer.model.model.layers[0].self_attn.q_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(GroupwiseError, match="not finite"):
        trainer.sample()


@pytest.mark.parametrize(
    "model",
    [
        lambda: tiny_model("gemma2"),
        lambda: tiny_model(hidden_act="gelu"),
        lambda: tiny_model(head_dim=12),
        lambda: tiny_model().double(),
    ],
)
def test_other_models_do_not_get_them(model):
    assert not suits_the_cpu_kernels(choose_policy(model()))


def test_a_wrong_kernel_is_caught_at_start_up(monkeypatch, capsys, own_trials):
    right = functions._SwiGlu.backward
    monkeypatch.setattr(functions._SwiGlu, "backward", staticmethod(lambda ctx, grad: right(ctx, grad * 1.05)))
    tiny_trainer(progress=True)
    assert "Note: running without the CPU kernels, because its gradients are off" in (said := capsys.readouterr().err)
    assert "Path: prefix tree, with oneDNN, joined projections\n" in said


def test_a_run_that_asks_to_be_compiled_is_told_what_it_loses(monkeypatch, capsys):
    monkeypatch.setattr("groupwise.trainer.models._compiles", lambda *_: False)
    tiny_trainer(progress=True, torch_compile=True)
    assert "running without the CPU kernels, because torch_compile is set. Leave it unset" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "value", "note"),
    [
        ("CXX", "no-such-compiler", "there is no compiler no-such-compiler. Install g++, or name it in CXX"),
        ("CXX", "false", "false could not build them (exit code 1). Install g++, or name it in CXX"),
        ("XDG_CACHE_HOME", __file__, "Set XDG_CACHE_HOME to another folder"),
    ],
    ids=["no compiler", "a broken compiler", "no cache"],
)
def test_a_run_that_cannot_build_them_names_the_fix(tmp_path, monkeypatch, capsys, own_trials, name, value, note):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(library, "library", library.library.__wrapped__)
    tiny_trainer(progress=True).train()
    assert note in (said := capsys.readouterr().err) and "Path: prefix tree, with oneDNN" in said


def test_a_damaged_build_is_replaced_and_a_later_process_needs_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "env g++")
    monkeypatch.setattr(library, "_FLAGS", (*library._FLAGS, "-O0"))  # which is quicker to build
    with monkeypatch.context() as unloaded:
        unloaded.setattr(library.ctypes, "CDLL", Path)
        path = library.library.__wrapped__()
        path.write_bytes((whole := path.read_bytes())[:50_000])
        assert library.library.__wrapped__().read_bytes() == whole
    monkeypatch.setattr(subprocess, "run", None)
    assert library.library.__wrapped__().product and len([*tmp_path.glob("groupwise/*")]) == 1


@pytest.mark.slow
def test_the_build_for_avx2():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-m", "not slow"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}, check=True)


@pytest.mark.real_model
def test_smollm(smollm):
    model, tokenizer = smollm
    policy = on_the_kernels(model)
    scoring.assert_matches_plain_twin(policy, scoring.smollm_rows(tokenizer), temperature=1.0)
    sampling.assert_smollm_matches_plain_twin(policy, tokenizer)
