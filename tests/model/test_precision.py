"""Matmuls in bfloat16, and an adapter's base held in it. Trained weights and log-probs stay in float32."""

from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from groupwise import GroupwiseError, Objective
from groupwise.model import backbone
from groupwise.model.precision import dither
from groupwise.runtime.device import pick_bf16, pick_device
from tests.tiny import ARCHITECTURES, LargestTensor, tiny_model, tiny_trainer


@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_every_pass_computes_in_bfloat16_and_they_agree(kind, checkpointing):
    model, dtypes = tiny_model(kind), set()
    layer = next(module for module in model.modules() if type(module).__name__ in ("Linear", "Conv1D"))
    layer.register_forward_hook(lambda _layer, _inputs, output: dtypes.add(output.dtype))
    objective = Objective.preset("gspo", beta=0.1)
    trainer = tiny_trainer(model, objective=objective, steps=1, bf16=True, gradient_checkpointing=checkpointing)
    dtypes.clear()

    (step,) = trainer.train()

    assert dtypes == {torch.bfloat16}
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert step["kl"] == step["ppo_kl"] == step["pg_clipfrac"] == 0 < step["grad_norm"]
    assert step["sampling/sampling_logp_difference/mean"] < 0.03


@pytest.mark.parametrize(("options", "is_on"), [({}, True), ({"sampler_correction": False}, False)])
def test_the_start_up_lines_say_when_bfloat16_turns_the_sampler_correction_on(capsys, options, is_on):
    tiny_trainer(bf16=True, progress=True, **options)
    assert ("Sampler correction: token_truncate" in capsys.readouterr().err) == is_on


def test_a_thousand_small_updates_move_a_weight_that_came_in_bfloat16():
    model, constant = tiny_model(num_hidden_layers=1).bfloat16(), {"lr_scheduler_type": "constant", "max_grad_norm": 0}
    weight = model.lm_head.weight
    weight.data[0, 0] = 0.02
    start = weight[0, 0].item()
    assert (weight[0, 0] - 1e-6).item() == start  # what an update in bfloat16 would do

    sizes = {"steps": 1000, "num_iterations": 1000, "prompts_per_batch": 1, "group_size": 2, "max_new_tokens": 1}
    trainer = tiny_trainer(model, rewards=lambda completions: [0, 1], learning_rate=1e-6, bf16=True, **constant | sizes)
    model.lm_head.weight.register_hook(torch.ones_like)
    trainer.train()
    dither(dithered := torch.tensor([[start]]))
    assert dithered.item() - model.lm_head.weight[0, 0].item() == pytest.approx(1e-3, rel=0.01)


def test_dithering_changes_no_value_in_bfloat16_and_is_the_same_in_any_shard():
    exact = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(torch.bfloat16).float().view(256, 256)
    dither(whole := exact.clone())
    torch.testing.assert_close(whole.bfloat16().float(), exact, rtol=0, atol=0, equal_nan=True)
    dither(shard := exact[70:90, 3:].clone())
    dither(inexact := exact[70:90] * 1.0001)
    assert torch.equal(shard, whole[70:90, 3:]) and torch.equal(inexact, exact[70:90] * 1.0001)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])  # on the CPU kernels where they take bfloat16, and by autocast
def test_a_model_that_computes_in_bfloat16_sees_its_first_small_update(kind):
    model = tiny_model(kind, hidden_size=128).bfloat16().float()
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data = (0.2 * weight.data / weight.data.std()).bfloat16().float()  # as large as SmolLM2's
    start = weight.detach().clone()
    trainer = tiny_trainer(model, steps=1, learning_rate=2e-5, bf16=True, max_grad_norm=0)
    weight.register_hook(torch.ones_like)
    trainer.train()
    assert (start - weight.bfloat16()).mean().item() == pytest.approx(2e-5, rel=0.3)


def test_a_run_in_float32_is_not_dithered():
    model = tiny_model().bfloat16().float()
    start = model.lm_head.weight.detach().clone()
    tiny_trainer(model, steps=1, learning_rate=1e-8).train()
    torch.testing.assert_close(model.lm_head.weight, start, rtol=0, atol=2e-8)


def test_a_step_with_a_large_vocabulary_kl_and_entropy_holds_nothing_of_tokens_by_vocabulary():
    model, kept = tiny_model(vocab_size=150_000, hidden_size=16, num_hidden_layers=1), []
    sizes = {"steps": 1, "prompts_per_batch": 1, "group_size": 2, "max_new_tokens": 200, "stop_token_ids": ()}
    objective = Objective(beta=0.1, entropy_coef=0.1)
    sizes["tokenizer"] = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(WordLevel({str(token): token for token in range(150_000)}, unk_token="0"))
    )
    trainer = tiny_trainer(model, rewards=lambda completions: [0, 1], objective=objective, bf16=True, **sizes)
    with (
        LargestTensor() as largest,
        torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x),
    ):
        (step,) = trainer.train()
    assert (step["completions/min_length"], step["kl"]) == (200, 0)
    assert largest.elements == model.lm_head.weight.numel()  # tokens x vocabulary is 25 times that
    assert sum(kept) < 2 * model.lm_head.weight.numel()


def test_kl_in_the_reward_leaves_the_first_ratio_at_exactly_one():
    objective = Objective.preset("gspo", beta=0.1, use_kl_in_reward=True)
    (step,) = tiny_trainer(objective=objective, steps=1, steps_per_generation=2, prompts_per_batch=8).train()
    assert step["ppo_kl"] == 0


@pytest.mark.parametrize(("generation", "default"), [(7, False), (8, True)])
def test_it_is_the_default_on_a_card_that_has_it(monkeypatch, generation, default):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device: (generation, 0))
    card = SimpleNamespace(type="cuda")
    assert (pick_bf16(card, None), pick_bf16(card, False), pick_bf16(torch.device("cpu"), None)) == (default, 0, 0)
    if not default:
        with pytest.raises(GroupwiseError, match="Leave bf16 and dtype unset"):
            pick_bf16(card, True)


def test_a_device_whose_bfloat16_is_broken_trains_in_float32_unless_it_was_asked_for(monkeypatch, capsys):
    right = backbone.bfloat16_copy
    monkeypatch.setattr(backbone, "bfloat16_copy", lambda weight, bias: right(weight.roll(1), bias))
    monkeypatch.setattr("groupwise.trainer.placement.pick_bf16", lambda *_: True)
    assert tiny_trainer(progress=True).train()[0]["sampling/sampling_logp_difference/max"] < 1e-4
    assert "running without bf16, because its logits in decoding are off" in capsys.readouterr().err
    with pytest.raises(GroupwiseError, match="bf16=True cannot take effect"):
        tiny_trainer(bf16=True)


def test_it_is_refused_for_a_model_in_float64():
    with pytest.raises(GroupwiseError, match="the model is in float64"):
        tiny_trainer(tiny_model().double(), bf16=True)


@pytest.mark.parametrize("requested", [None, "cuda", "CUDA"])
def test_each_rank_takes_its_own_gpu(monkeypatch, requested):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    assert pick_device(requested) == torch.device("cuda:1")
