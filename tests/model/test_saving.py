"""What is saved is what was trained, and saving replaces nothing but a model's own files."""

import errno
import json
import os
import shutil
from copy import deepcopy
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model, inject_adapter_in_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from groupwise import GroupwiseError, GroupwiseWarning
from tests.model.test_lora import LORA, adapted, four_bit, logps
from tests.tiny import answers, tiny_model, tiny_tokenizer, tiny_trainer, weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
load = AutoModelForCausalLM.from_pretrained


@pytest.fixture
def base(tmp_path):
    tiny_model(attention_bias=True).save_pretrained(tmp_path / "base", max_shard_size=20_000)
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture(scope="module")
def trained():
    trainer = tiny_trainer(tokenizer=tiny_tokenizer(chat_template=None))
    trainer.train()
    return trainer


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_reloads(trainer, model):
    for layer in model.modules():  # on some processors, bitsandbytes picks a kernel that rounds to bfloat16
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    torch.testing.assert_close(logps(model), logps(trainer.model), atol=2e-5, rtol=0)


def test_only_the_models_own_files_are_replaced(trained, base):
    theirs = {"README.md": b"mine", "model.gguf": b"GGUF", "notes/config.json": b"{}", "tokenizer.model": b"pieces"}
    for name, data in (theirs | {"additional_chat_templates/tools.jinja": b"old"}).items():
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_bytes(data)
    trained.save(base)
    trained.save(base.parent / "fresh")
    assert contents(base) == contents(base.parent / "fresh") | theirs
    assert torch.equal(weights(load(base)), weights(trained.model))
    assert AutoTokenizer.from_pretrained(base).chat_template is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", '{"port": 80}'),
        ("config.json", "// mine"),
        ("chat_template.jinja", "mine"),
        ("tokenizer.json", ""),
    ],
)
def test_a_projects_own_file_is_never_replaced(trained, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(GroupwiseError, match=f"{name}.* Use another folder"):
        trained.save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name] and (tmp_path / name).read_text() == text


def test_a_link_to_a_folder_is_followed_and_one_to_a_file_is_not(trained, base, tmp_path):
    before, cached = contents(base), tmp_path / "cached"
    cached.mkdir()
    for file in base.iterdir():  # as in the hub's cache
        (cached / file.name).symlink_to(Path("../base", file.name))
    (tmp_path / "link").symlink_to(cached)
    for _ in range(2):
        trained.save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and contents(base) == before
    assert torch.equal(weights(load(cached)), weights(trained.model))


def test_a_file_system_without_links_is_pointed_out(trained, base, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "symlink", refuse)
    with pytest.warns(GroupwiseWarning, match="has no links"):
        trained.save(base)
    assert torch.equal(weights(load(base)), weights(trained.model)) and not list(base.glob("model-*"))


def edited(folder):
    model = load(folder)
    model.model.embed_tokens.weight.data[9, 3] += 0.5
    return model


def resized(folder):
    model = load(folder)
    model.resize_token_embeddings(56)
    return model


def with_added_adapter(folder):
    model = load(folder)
    model.add_adapter(LoraConfig(**LORA), "mine")
    return model


def injected_and_unfrozen(folder):
    return inject_adapter_in_model(LoraConfig(**LORA), load(folder)).requires_grad_(True)


PISSA = LORA | {"init_lora_weights": "pissa_niter_2"}
PATTERNS = {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}
# The model, its peft_config, and whether its base has to be saved too.
ADAPTERS = {
    "plain": (str, LORA, False),
    "loaded": (load, LORA, False),
    "biases and a whole head": (str, LORA | {"bias": "all", "modules_to_save": ["lm_head"]}, False),
    "DoRA": (str, LORA | {"use_dora": True}, False),
    "PiSSA": (str, PISSA, False),
    "PiSSA with patterns": (str, LORA | PATTERNS | {"init_lora_weights": "pissa"}, False),
    "PiSSA, made before": (lambda folder: get_peft_model(load(folder), LoraConfig(**PISSA)), None, False),
    "PiSSA on an edited base": (edited, PISSA, True),
    "OLoRA": (str, LORA | {"init_lora_weights": "olora"}, False),
    "injected": (lambda folder: inject_adapter_in_model(LoraConfig(**LORA), load(folder)), None, False),
    "injected and unfrozen": (injected_and_unfrozen, None, True),
    "added by transformers": (with_added_adapter, None, False),
    "one weight edited": (edited, LORA, True),
    "resized": (resized, LORA, True),
    "another config": (lambda folder: load(folder, rms_norm_eps=0.1), LORA, True),
    "rounded": (lambda folder: load(folder, dtype=torch.bfloat16).float(), LORA, True),
    "an earlier adapter merged in": (lambda folder: adapted(load(folder)).merge_and_unload(), LORA, True),
    "made in memory": (lambda _: tiny_model("gpt2"), PISSA | {"fan_in_fan_out": True}, True),
    "4-bit": (four_bit, LORA, True),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_reloads_as_it_was_trained(base, tmp_path, kind):
    make, peft_config, needs_its_base = ADAPTERS[kind]
    trainer = tiny_trainer(make(base), peft_config=peft_config, steps=1)
    start = logps(trainer.model)
    trainer.train()
    before = weights(trainer.model)
    assert (logps(trainer.model) - start).abs().max() > 1e-2

    trainer.save(alone := tmp_path / "alone")
    trainer.save(tmp_path / "merged", merge=True)
    assert (alone / "adapter_base").exists() == needs_its_base
    assert torch.equal(weights(trainer.model), before)
    for model in (load(alone), AutoPeftModelForCausalLM.from_pretrained(alone), load(tmp_path / "merged")):
        assert_reloads(trainer, model)
    if not needs_its_base:
        assert_reloads(trainer, PeftModel.from_pretrained(load(base), alone))


def test_a_saved_base_moves_with_its_adapter_and_survives_the_next_save(base, tmp_path):
    first = tiny_trainer(edited(base), peft_config=LORA)
    with pytest.warns(GroupwiseWarning, match="differs from what .*base' loads, so it is saved too"):
        first.save(tmp_path / "first")
    second = tiny_trainer(moved := shutil.move(tmp_path / "first", tmp_path / "moved"))
    assert_reloads(first, second.model)
    second.train(), second.save(moved)
    assert_reloads(second, load(moved))
    tiny_trainer(base, peft_config=LORA).save(moved)
    assert not contents(moved / "adapter_base")


def test_a_base_that_changes_later_is_noticed(base, tmp_path):
    trainer = tiny_trainer(base, peft_config=LORA)
    trainer.train(), trainer.save(base, merge=True), trainer.save(tmp_path / "alone")
    assert_reloads(trainer, load(tmp_path / "alone"))


@pytest.mark.parametrize("make", [str, load])
def test_replicated_layers_reload(base, tmp_path, make):
    trainer = tiny_trainer(make(base), peft_config=LORA | {"layer_replication": [[0, 2], [1, 2]]})
    trainer.train(), trainer.save(tmp_path / "alone")
    assert_reloads(trainer, AutoPeftModelForCausalLM.from_pretrained(tmp_path / "alone"))
    assert (json.loads((tmp_path / "alone/adapter_config.json").read_text())["layer_replication"] is None) == (
        make is load
    )


def test_a_model_that_could_not_be_saved_as_trained_is_refused(tmp_path):
    two, merged = adapted(), adapted()
    two.add_adapter("other", LoraConfig(**LORA))
    two.base_model.set_adapter(["default", "other"])
    merged.merge_adapter()
    AutoModelForSequenceClassification.from_config(tiny_model().config).save_pretrained(tmp_path)
    for model, message in [(two, "2 active adapters"), (merged, "merged or disabled"), (tmp_path, "lm_head.* random")]:
        with pytest.raises(GroupwiseError, match=message):
            tiny_trainer(model)


def test_in_bfloat16_the_sampler_sees_a_young_adapter():
    """Its change of each weight is below what bfloat16 resolves, so a merged copy would equal the base."""
    model = adapted(tiny_model().bfloat16().float())
    for layer in (each for each in model.modules() if hasattr(each, "lora_B")):
        layer.base_layer.weight.data.copy_(0.25 * layer.base_layer.weight.sign())
        layer.lora_A["default"].weight.data.fill_(1)
        layer.lora_B["default"].weight.data.fill_(4e-4 / (LORA["r"] * layer.scaling["default"]))
    bare = deepcopy(model)
    for name, parameter in bare.named_parameters():
        parameter.data *= "lora_B" not in name

    def sampled(each):
        groups, _ = answers(tiny_trainer(each, bf16=True), [{"prompt": "say a"}], 1, temperature=0)
        return groups[0].rollouts[0].logps

    assert sampled(model) != sampled(bare)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3", {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}),
        ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    ],
)
def test_adapters_on_tied_embeddings_and_on_experts(tmp_path, kind, settings):
    tiny_model(kind).save_pretrained(tmp_path / "base")
    make = partial(tiny_trainer, tmp_path / "base", peft_config={"r": 2} | settings, output_dir=tmp_path / "run")
    (trainer := make()).train()
    trainer.save(tmp_path / "alone"), trainer.save(tmp_path / "merged", merge=True)
    assert not (tmp_path / "alone/adapter_base").exists()
    for model in (
        make().model,
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "alone"),
        load(tmp_path / "merged"),
    ):
        assert_reloads(trainer, model)
