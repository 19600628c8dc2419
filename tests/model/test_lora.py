"""LoRA: from a config, a saved adapter or peft's wrapper, and saved alone or merged."""

import json
from copy import deepcopy

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from groupwise import GroupwiseError, Objective
from groupwise.model.backbone import Speedup
from groupwise.model.policy import PlainPolicy, TreePolicy
from groupwise.objective.presets import REWARD_PRESETS
from tests.learner.test_update import check
from tests.tiers import cases
from tests.tiny import alone, answers, tiny_model, tiny_tokenizer, tiny_trainer, weights

LORA = {"r": 4, "target_modules": "all-linear", "lora_dropout": 0.1}
PROMPT, COMPLETION = (1, 9, 10), (11, 12, 13)


def adapted(model=None, **changes):
    """With an adapter that already changes the outputs."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return get_peft_model(model or tiny_model(), LoraConfig(**LORA | {"init_lora_weights": False} | changes)).eval()


def logps(model):
    return alone(model, PROMPT, COMPLETION)[0].detach()


def parameters(model, *, trained):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad == trained}


@pytest.fixture
def base(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize("name", cases(REWARD_PRESETS, quick=["dapo", "gspo"]))
def test_every_preset_updates_an_adapter_as_the_plain_loop_does(tmp_path, name):
    model = adapted(tiny_model("gpt2"), fan_in_fan_out=True)
    check(tmp_path, Objective.preset(name, beta=0.1), model, token_budget=30, steps=3)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_every_adapted_layer_moves_and_nothing_else(checkpointing):
    trainer = tiny_trainer(peft_config=LORA, gradient_checkpointing=checkpointing, objective=Objective(beta=0.1))
    adapter, frozen = parameters(trainer.model, trained=True), parameters(trainer.model, trained=False)
    first, second = trainer.train()
    now = dict(trainer.model.named_parameters())
    assert isinstance(trainer._run.models.parallel.policy, TreePolicy)
    assert (first["kl"], first["ppo_kl"]) == (0, 0)
    assert second["kl"] > 0
    assert len(adapter) == 2 * 2 * 7
    assert not any(torch.equal(now[name], before) for name, before in adapter.items())
    assert all(torch.equal(now[name], before) for name, before in frozen.items())


def test_the_sampler_uses_the_adapter():
    trainer = tiny_trainer(adapted())
    (group,), _ = answers(trainer, [{"prompt": "say a"}], 3)
    for rollout in group.rollouts:
        own, bare = (
            alone(each, group.prompt.token_ids, rollout.token_ids)[0] for each in (trainer.model, tiny_model())
        )
        torch.testing.assert_close(torch.tensor(rollout.logps), own, atol=1e-4, rtol=0)
        assert not torch.allclose(own, bare, atol=1e-2)


def test_the_seed_fixes_a_new_adapter():
    first, again, other = (weights(tiny_trainer(peft_config=LORA, seed=seed).model) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_the_reference_is_the_starting_adapter_on_the_same_base():
    trainer = tiny_trainer(adapted(), objective=Objective(beta=0.1))
    start, reference = logps(trainer.model), trainer._run.learner.reference.model
    assert trainer.train()[0]["kl"] == 0
    assert torch.equal(logps(reference), start)
    assert not torch.equal(logps(trainer.model), start)
    own = {p.data_ptr() for p in trainer.model.parameters()}
    assert all((p.data_ptr() in own) != ("lora_" in name) for name, p in reference.named_parameters())


def test_an_adapter_on_the_head_trains_on_the_fallback(tmp_path):
    model = adapted(tiny_model("gpt2", tie_word_embeddings=False), target_modules=["lm_head"])
    assert isinstance(tiny_trainer(deepcopy(model))._run.models.parallel.policy, PlainPolicy)
    check(tmp_path, "grpo", model, steps=2)


def test_a_saved_adapter_opens_alone_or_merged_and_trains_on(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = tiny_trainer("base", peft_config=LORA, output_dir="run")
    trainer.train()
    trainer.save("alone")
    trainer.save("merged", merge=True)
    monkeypatch.chdir(base)

    again = tiny_trainer(tmp_path / "alone")
    assert not (tmp_path / "alone/model.safetensors").exists()
    assert json.loads((tmp_path / "run/run.json").read_text())["recipe"]["peft_config"]["r"] == 4
    for model in (
        again.model,
        *(AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("alone", "merged")),
    ):
        torch.testing.assert_close(logps(model), logps(trainer.model), atol=1e-5, rtol=0)
    assert again.train()[0]["grad_norm"] > 0
    with pytest.raises(GroupwiseError, match="holds an adapter"):
        trainer.save(tmp_path / "alone", merge=True)
    with pytest.raises(GroupwiseError, match="holds a whole model"):
        trainer.save(base)


def four_bit(folder):
    quantisation = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantisation, device_map="cpu")


@pytest.mark.parametrize("load", [lambda folder: tiny_model().bfloat16(), four_bit], ids=["bfloat16", "4-bit"])
@pytest.mark.parametrize("exports", cases([3, 100], quick=[3]))
def test_exports_leave_the_base_as_it_was(base, tmp_path, load, exports):
    trainer = tiny_trainer(adapted(load(base)))
    before = parameters(trainer.model, trained=False)
    for _ in range(exports):
        trainer.save(tmp_path / "merged", merge=True)
    after = parameters(trainer.model, trained=False)
    assert all(torch.equal(after[name], value) for name, value in before.items())


def test_a_four_bit_base_trains_an_adapter_on_the_tree(base):
    trainer = tiny_trainer(four_bit(base), peft_config=LORA, objective=Objective(beta=0.1))
    first, second = trainer.train()
    assert isinstance(trainer._run.models.parallel.policy, TreePolicy)
    assert first["kl"] == 0 < second["kl"]
    with pytest.raises(GroupwiseError, match="quantised .* Give peft_config"):
        tiny_trainer(four_bit(base))


@pytest.mark.parametrize(
    ("changes", "is_merged"),
    [
        ({}, True),
        ({"target_modules": ["q_proj", "v_proj"], "use_rslora": True}, True),
        ({"use_dora": True}, False),
        ({"lora_bias": True}, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("has_kernels", [False, True])
def test_the_sampler_reads_a_merged_copy(monkeypatch, changes, is_merged, has_kernels):
    if not has_kernels:
        monkeypatch.setattr("groupwise.trainer.models.suits_the_cpu_kernels", lambda _: False)
    trainer, passes = tiny_trainer(adapted(tiny_model(attention_bias=True, mlp_bias=True), **changes)), []
    query = trainer._run.models.parallel.policy.layers[0].self_attn.q_proj
    query.base_layer.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    frozen = parameters(trainer.model, trained=False)
    assert all(step["sampling/sampling_logp_difference/max"] < 1e-4 for step in trainer.train())
    assert has_kernels or Speedup.JOINED in trainer._run.models.parallel.policy.speedups
    assert all(passes) == is_merged
    assert all(torch.equal(value, frozen[name]) for name, value in parameters(trainer.model, trained=False).items())


def test_an_adapter_in_inference_mode_is_refused(base, tmp_path):
    adapted().save_pretrained(tmp_path / "adapter")
    with pytest.raises(GroupwiseError, match="is_trainable=True"):
        tiny_trainer(PeftModel.from_pretrained(tiny_model(), tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("make", "peft_config", "message"),
    [
        (adapted, LORA, "has an adapter already"),
        (tiny_model, {"rank": 4}, "Unknown key of peft_config 'rank'"),
        (tiny_model, {"target_modules": ["query"]}, "Check peft_config's target_modules"),
        (tiny_model, {"target_modules": ["q_proj", "v_porj"]}, "no module 'v_porj'"),
        (tiny_model, {"lora_alpha": 0}, "lora_alpha"),
        (lambda: adapted().requires_grad_(True), None, "lost when the adapter is saved"),
        (tiny_model, IA3Config(), "must be LoRA"),
        (lambda: get_peft_model(tiny_model(), IA3Config()), None, "must be LoRA"),
    ],
)
def test_what_cannot_be_adapted_is_refused(make, peft_config, message):
    with pytest.raises(GroupwiseError, match=message):
        tiny_trainer(make(), peft_config=peft_config)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("targets", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]], ids=str)
def test_merging_into_one_of_two_tied_layers_leaves_the_other_alone(tmp_path, targets):
    trainer = tiny_trainer(adapted(tiny_model("qwen3"), target_modules=targets))
    trainer.save(tmp_path, merge=True)
    torch.testing.assert_close(logps(AutoModelForCausalLM.from_pretrained(tmp_path)), logps(trainer.model))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("changes", [{"lora_bias": True}, {"layer_replication": [[0, 2], [1, 2]]}], ids=str)
def test_a_merge_that_cannot_be_made_says_what_to_do(tmp_path, changes):
    with pytest.raises(GroupwiseError, match="Save it alone"):
        tiny_trainer(peft_config=LORA | changes).save(tmp_path, merge=True)


def test_an_adapter_with_a_name_is_saved_like_any_other(tmp_path):
    model = get_peft_model(tiny_model(), LoraConfig(**LORA, init_lora_weights=False), adapter_name="mine")
    tiny_trainer(model).save(tmp_path)
    torch.testing.assert_close(logps(PeftModel.from_pretrained(tiny_model(), tmp_path)), logps(model))


def test_there_is_nothing_to_merge_without_an_adapter(tmp_path):
    with pytest.raises(GroupwiseError, match="has none"):
        tiny_trainer().save(tmp_path, merge=True)
