"""The CPU's speed-ups against the plain twins, and what happens when one is wrong or cannot run."""

import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters

from groupwise import GroupwiseError, Objective
from groupwise.engine.speedups import available_speedups, with_speedups
from groupwise.engine.startup_check import choose_policy
from groupwise.model import backbone
from groupwise.model.backbone import Speedup
from groupwise.model.kernels import linear
from tests.engine import test_sampler as sampling
from tests.model import test_scoring as scoring
from tests.shared import ROOT
from tests.tiny import EOS, ON_THE_TREE, assert_same_gradients, take_gradients, tiny_model, tiny_trainer

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


def checked(model, *more):
    policy = choose_policy(model)
    policy, failures = with_speedups(policy, [*available_speedups(policy), *more], 512)
    assert failures == {}
    return policy


def assert_matches_plain_twins(policy):
    for checkpointing in (0, 0.5, 1):
        scoring.assert_matches_plain_twin(policy, scoring.branching_rows(), checkpointing=checkpointing)
    stops = (6, 7, 8)
    groups = sampling.sample(sampling.sampler_of(policy), stop_token_ids=stops)
    sampling.assert_matches_plain_twin(policy, groups, {EOS, *stops})
    assert not any("forward" in vars(module) for module in policy.model.modules())


@needs_onednn
@pytest.mark.parametrize("kind", ON_THE_TREE)
def test_onednn(kind):
    policy = checked(tiny_model(kind))
    assert policy.speedups == (Speedup.ONEDNN, Speedup.JOINED)
    assert_matches_plain_twins(policy)


@pytest.mark.parametrize("kind", ["llama", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_compiled_layers_share_their_code_across_depths_sizes_and_weights(kind):
    torch.compiler.reset()
    policy = checked(tiny_model(kind, num_hidden_layers=4), Speedup.COMPILE)
    with torch.no_grad():
        policy.logprobs(scoring.branching_rows()[:2], 1.0)
    compiled = counters["stats"]["unique_graphs"]
    policy.model.load_state_dict(tiny_model(kind, seed=1, num_hidden_layers=4).state_dict())
    assert_matches_plain_twins(policy)
    assert counters["stats"]["unique_graphs"] == compiled > 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5_text", "falcon_h1", "lfm2"])
def test_compiled_recurrent_layers(kind):
    torch.compiler.reset()
    assert_matches_plain_twins(checked(tiny_model(kind), Speedup.COMPILE))


@needs_onednn
def test_a_wrong_gradient_is_caught_at_start_up(monkeypatch, capsys, own_trials):
    right = linear._OneDnnLinear.backward
    monkeypatch.setattr(linear._OneDnnLinear, "backward", staticmethod(lambda ctx, grad: right(ctx, grad * 1.01)))
    trainer = tiny_trainer(tiny_model("gemma2"), progress=True)
    assert "Path: prefix tree, with joined projections\n" in (said := capsys.readouterr().err)
    assert "Note: running without oneDNN, because its gradients are off" in said
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


WITHOUT_A_COMPILER = """
from tests.tiny import tiny_trainer
rows = iter([{"prompt": "a"}] * 2)
assert tiny_trainer(data=rows, steps=10**6, progress=True).train()[0]["grad_norm"] > 0
tiny_trainer(torch_compile=True)
"""


def test_without_a_compiler_a_long_run_goes_on_unless_compiling_was_asked_for(tmp_path):
    environment = os.environ | {"CXX": str(tmp_path / "missing"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", WITHOUT_A_COMPILER]
    said = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True).stderr
    assert "Note: running without the CPU kernels" in said and "Note: running without torch.compile" in said
    assert "torch_compile=True cannot take effect" in said.splitlines()[-1]
    assert "C++ compiler" in said.splitlines()[-1]


def test_compiling_is_refused_off_the_tree_path():
    with pytest.raises(GroupwiseError, match="off the tree path, because it has recurrent"):
        tiny_trainer(tiny_model("mamba"), torch_compile=True)


def test_compiling_is_refused_when_every_layer_is_patched():
    model = tiny_model()
    for layer in model.model.layers:
        layer.forward = layer.forward
    with pytest.raises(GroupwiseError, match="no decoder layers"):
        tiny_trainer(model, torch_compile=True)


@needs_onednn
def test_projections_that_only_look_like_siblings_get_their_own_inputs():
    model = tiny_model()
    model.model.layers[0].self_attn.k_proj.register_forward_pre_hook(lambda _layer, inputs: 2 * inputs[0])
    assert_matches_plain_twins(checked(model))


@pytest.mark.parametrize("kind", ["llama", "qwen3"], ids=["untied", "tied"])
def test_a_second_micro_batch_adds_to_the_vocabularys_gradient_in_place(kind):
    policy, rows = choose_policy(tiny_model(kind, vocab_size=50_000)), scoring.branching_rows()

    def backward():
        policy.logprobs(rows, 1.0)[0].sum().backward()

    backward()
    once = {name: parameter.grad.clone() for name, parameter in policy.model.named_parameters()}
    with torch.profiler.profile(profile_memory=True) as profiler:
        backward()
    assert max(event.self_cpu_memory_usage for event in profiler.events()) < policy.model.lm_head.weight.nbytes
    assert_same_gradients(take_gradients(policy.model), {name: 2 * each for name, each in once.items()}, 1e-5)


def test_a_hook_on_the_vocabularys_weights_still_sees_their_gradient():
    model = tiny_model("qwen3")
    model.lm_head.weight.register_hook(torch.zeros_like)
    before = model.lm_head.weight.detach().clone()
    assert tiny_trainer(model).train()[0]["grad_norm"] > 0
    assert torch.equal(model.lm_head.weight, before)


def test_a_short_run_does_not_compile_nor_does_one_that_says_so():
    for trainer in (tiny_trainer(tiny_model("phi")), tiny_trainer(tiny_model("phi"), steps=10**6, torch_compile=False)):
        assert Speedup.COMPILE not in trainer._run.models.parallel.policy.speedups


def test_the_check_keeps_within_a_short_context():
    policy = choose_policy(tiny_model("gpt2", n_positions=12))
    assert with_speedups(policy, available_speedups(policy), 12)[1] == {}


@pytest.mark.slow
@pytest.mark.real_model
def test_smollm(smollm):
    model, tokenizer = smollm
    torch.compiler.reset()
    policy = checked(model, Speedup.COMPILE)
    scoring.assert_matches_plain_twin(policy, scoring.smollm_rows(tokenizer), temperature=1.0)
    sampling.assert_smollm_matches_plain_twin(policy, tokenizer)


@needs_onednn
def test_a_teacher_and_a_reference_use_onednn_only_where_it_is_right(monkeypatch):
    def trainer():
        frozen = {"teacher": tiny_model("gemma2", seed=1), "ref_model": tiny_model("gemma2", seed=2)}
        return tiny_trainer(objective=Objective(beta=0.1, teacher_coef=1), **frozen)

    fast = trainer()
    assert fast._run.models.teacher.speedups == fast._run.models.reference.speedups == (Speedup.ONEDNN,)
    monkeypatch.setattr(backbone, "onednn_linear", lambda inputs, weight, bias=None: 2 * inputs @ weight.T)
    plain, groups = trainer(), fast.sample()
    assert plain._run.models.teacher.speedups == ()
    monkeypatch.undo()
    for role in ("teacher", "reference"):
        torch.testing.assert_close(fast.logprobs(groups, role), plain.logprobs(groups, role), rtol=0, atol=1e-4)


COUNTING_WHAT_IS_COMPILED = """
from torch._dynamo.utils import counters
from tests.tiny import tiny_model, tiny_trainer
tiny_trainer(tiny_model("gemma2"), torch_compile=True, steps=2).train()
print(counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.slow
def test_a_second_run_generates_no_code(tmp_path):
    def misses_and_hits():
        command, cache = [sys.executable, "-c", COUNTING_WHAT_IS_COMPILED], {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        return [*map(int, subprocess.check_output(command, cwd=ROOT, env=os.environ | cache).split())]

    first, second = misses_and_hits(), misses_and_hits()
    assert first[0] > 0 and second == [0, sum(first)]
