"""Vision-language models against their own forward pass, on inputs from their own processor."""

import json
from copy import deepcopy

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText, AutoProcessor

from groupwise import GroupwiseError, GroupwiseWarning, Objective, TrainConfig, Trainer
from groupwise.model.backbone import vision_layers
from groupwise.model.policy import TreePolicy
from groupwise.objective.presets import REWARD_PRESETS
from groupwise.trainer.loop import next_batch
from tests.learner.test_update import SETTINGS
from tests.tiers import cases
from tests.tiny import Echo, tiny_model, tiny_trainer, vowels, weights
from tests.tiny_vision import (
    FIRST,
    SECOND,
    VISION,
    alone_with_pictures,
    picture,
    picture_rows,
    tiny_vision_model,
    vision_trainer,
)

GAP = "sampling/sampling_logp_difference/max"


def saved_rollouts(folder):
    groups = [json.loads(line) for line in (folder / "rollouts.jsonl").read_text().splitlines()]
    return [group | rollout | {"id": n} for n, group in enumerate(groups) for rollout in group["rollouts"]]


def assert_trains_as_the_plain_loop(folder, kind, objective, **options):
    """Two updates that share out one shuffled batch, so that old and reference log-probs take passes of their own."""
    (twin, processor), data = tiny_vision_model(kind), picture_rows()
    reference, start = deepcopy(twin), weights(twin)
    config = SETTINGS | {"prompts_per_batch": 6, "steps_per_generation": 2, "max_grad_norm": None} | options
    trainer = vision_trainer(kind, objective=objective, output_dir=folder, **config)
    history, rows = trainer.train(), saved_rollouts(folder)

    def scored(model):
        pairs = [(data[int(row["source"].split()[-1]) - 1], row["completion_ids"]) for row in rows]
        return pad_sequence([alone_with_pictures(model, processor, *pair, 0.8) for pair in pairs], batch_first=True)

    old = scored(reference).detach()
    sampled = pad_sequence([torch.tensor(row["logps"]) for row in rows], batch_first=True)
    torch.testing.assert_close(sampled, old, rtol=0, atol=1e-4)
    mask = trainer.objective.loss_mask(sampled != 0, torch.tensor([row["finish_reason"] == "length" for row in rows]))
    advantages = torch.tensor([row["advantage"] for row in rows])
    optimizer = torch.optim.AdamW(twin.parameters(), 0.05, eps=0.1, weight_decay=0)
    for step, part in zip(history, torch.arange(len(rows)).chunk(2), strict=True):
        inputs = {"logps": scored(twin), "mask": mask, "advantages": advantages, "old_logps": old, "ref_logps": old}
        loss = trainer.objective(**{name: values[part] for name, values in inputs.items()}).loss
        optimizer.zero_grad(set_to_none=False)
        loss.backward()
        optimizer.step()
        assert step["loss"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-5)
    change = weights(twin) - start
    assert (weights(trainer.model) - start - change).norm() < 1e-3 * change.norm()


@pytest.mark.parametrize("token_budget", cases([25, 1000], quick=[25]))
@pytest.mark.parametrize("kind", cases(VISION, quick=["idefics3", "qwen2_5_vl", "gemma3"]))
def test_pictures_follow_their_rows_into_every_pass(tmp_path, kind, token_budget):
    assert_trains_as_the_plain_loop(tmp_path, kind, Objective(beta=0.5), token_budget=token_budget)


@pytest.mark.slow
def test_with_compiled_layers_and_no_checkpointing(tmp_path):
    torch.compiler.reset()
    assert_trains_as_the_plain_loop(tmp_path, "qwen2_5_vl", "grpo", torch_compile=True, gradient_checkpointing=False)


@pytest.mark.parametrize("name", cases(REWARD_PRESETS, quick=["dapo", "gspo"]))
def test_swapping_the_picture_changes_the_loss_under_every_preset(monkeypatch, name):
    def after_an_update(seed):
        """On the same completions. A first update's ratio is 1, whatever the picture."""
        (model, processor), data = tiny_vision_model(), [{"prompt": "say:", "image": picture(seed)}]
        options = {"objective": name, "num_iterations": 2, "learning_rate": 1e-7}  # too small a step to be clipped
        trainer = tiny_trainer(model.double(), data, tokenizer=processor, **options)
        return trainer.train()[1]["loss"]

    def same_tokens(weights, draws):
        return (draws * 20).long() + 18

    monkeypatch.setattr("groupwise.engine.sampler._invert", same_tokens)
    assert after_an_update(0) == after_an_update(0) != pytest.approx(after_an_update(1), rel=1e-7)


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl"])
def test_a_picture_is_encoded_once_for_its_group(kind):
    data = [{"prompt": "say:", "image": picture(seed)} for seed in range(2)]
    trainer, calls = vision_trainer(kind, data, steps=1, group_size=8, gradient_checkpointing=False), []
    vision_layers(trainer.model)[0].register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    trainer.train()
    assert calls == [False, False, True, True]


@pytest.mark.filterwarnings("ignore:Sampling with top_k")
@pytest.mark.parametrize("kind", cases(VISION, quick=["idefics3", "qwen2_5_vl"]))
def test_placeholders_are_never_sampled(tmp_path, kind):
    banned = [FIRST, SECOND] if kind.startswith("qwen") else [FIRST]
    model, processor = tiny_vision_model(kind)
    head = model.lm_head
    head.bias = torch.nn.Parameter(torch.zeros(head.out_features).index_fill(0, torch.tensor(banned), 20))
    trainer = tiny_trainer(
        model, picture_rows(), tokenizer=processor, output_dir=tmp_path, top_k=1, check_rewards=False
    )
    assert max(step[GAP] for step in trainer.train()) < 1e-3
    assert not set(banned) & {token for row in saved_rollouts(tmp_path) for token in row["completion_ids"]}


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def test_a_prefill_in_small_chunks_and_a_small_pool_sees_the_same_pictures(kind):
    trainer, (twin, processor), data = vision_trainer(kind), tiny_vision_model(kind), picture_rows()
    limits = trainer._run.models.limits
    limits.prefill_tokens, limits.kv_cache_tokens = 7, 1
    for row, group in zip(data, trainer.sample(data, group_size=2), strict=True):
        for each in group.rollouts:
            want = alone_with_pictures(twin, processor, row, each.token_ids).detach()
            torch.testing.assert_close(torch.tensor(each.logps), want, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", cases(VISION, quick=["idefics3", "qwen3_5", "gemma3"]))
def test_episodes_keep_the_picture_in_view(kind):
    trainer = vision_trainer(kind, environment=Echo, max_new_tokens=80, max_turn_tokens=4, prompts_per_batch=6, steps=1)
    (step,) = trainer.train()
    assert step["completions/max_length"] > 4
    assert step[GAP] < 1e-4


def test_generic_trains_on_the_prompt_but_not_on_placeholders():
    trainer = vision_trainer(data=picture_rows()[1:2], masking_strategy="generic")
    example = next_batch(trainer).collected.examples[0]
    left_out = set(range(1, len(example.token_ids))) - set(example.trained)
    assert [example.token_ids[place] for place in left_out] == [FIRST] * 4
    assert trainer.train()[0]["grad_norm"] > 0


def test_a_prompt_that_its_pictures_make_too_long_is_skipped_and_counted():
    data = [{"prompt": "a", "images": [picture(0, size)]} for size in ((32, 32), (8, 8))]
    with pytest.warns(GroupwiseWarning, match="row 1 as too long, with 36 tokens with its pictures"):
        history = vision_trainer("qwen2_5_vl", data, max_prompt_length=30).train()
    assert [step["prompts/too_long"] for step in history] == [1, 1]
    with pytest.raises(GroupwiseError, match="Every prompt is too long"):
        vision_trainer("qwen2_5_vl", data[:1], max_prompt_length=30)


def test_a_model_that_needs_the_fallback_for_pictures_keeps_the_tree_for_text(monkeypatch):
    monkeypatch.setattr("groupwise.engine.pictures.both_ways", lambda attend, *_: attend)
    trainer = vision_trainer("gemma3", picture_rows()[:1])
    assert isinstance(trainer._run.models.parallel.policy, TreePolicy)
    with pytest.raises(GroupwiseError, match="takes no pictures, because its logits after a picture differ"):
        trainer.evaluate(picture_rows())


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl"])
def test_an_adapter_is_saved_with_its_processor_and_trains_on(tmp_path, kind):
    for part in tiny_vision_model(kind):
        part.save_pretrained(tmp_path / "base")

    def trainer_of(model, **options):
        config = TrainConfig(steps=2, max_new_tokens=4, learning_rate=0.01, prompts_per_batch=6, progress=False)
        return Trainer(model, picture_rows(), vowels, objective=Objective(beta=0.1), config=config, **options)

    first = trainer_of(tmp_path / "base", peft_config={"r": 2, "target_modules": "all-linear"})
    assert max(step[GAP] for step in first.train()) < 1e-4
    assert all(p.any() for name, p in first.model.named_parameters() if "lora_B" in name)
    first.save(tmp_path / "adapter")
    first.save(tmp_path / "merged", merge=True)
    want = first.evaluate(picture_rows(), temperature=0)
    assert want["prompts"] == 6
    for folder in ("adapter", "merged"):
        assert trainer_of(tmp_path / folder).evaluate(picture_rows(), temperature=0) == want


def test_processor_settings_take_effect_and_are_saved(tmp_path):
    trainer = vision_trainer(data=picture_rows()[1:2], processor_kwargs={"do_image_splitting": True})
    assert trainer._run.data.feed.first.token_ids.count(FIRST) == 5 * 4
    assert trainer.train()[0][GAP] < 1e-4
    trainer.save(tmp_path)
    assert AutoProcessor.from_pretrained(tmp_path).image_processor.do_image_splitting
    assert torch.equal(weights(AutoModelForImageTextToText.from_pretrained(tmp_path)), weights(trainer.model))
    with pytest.raises(GroupwiseError, match="Did you mean 'do_image_splitting'"):
        vision_trainer(processor_kwargs={"image_splitting": True})
    with pytest.raises(GroupwiseError, match="no effect without a vision model"):
        tiny_trainer(processor_kwargs={"do_image_splitting": True})


def test_processor_settings_win_over_the_defaults_of_a_call():
    settings = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8, "pan_and_scan_max_num_crops": 4}
    data = [{"prompt": "a", "image": picture(0, (96, 32))}]
    trainers = vision_trainer("gemma3", data, processor_kwargs=settings), vision_trainer("gemma3", data)
    assert [each._run.data.feed.first.token_ids.count(FIRST) for each in trainers] == [4 * 4, 4]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"do_image_splitting": "false"}, "do_image_splitting"), ({"image_seq_len": 9}, "needs another image_seq_len")],
)
def test_processor_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(GroupwiseError, match=message):
        vision_trainer(processor_kwargs=settings)


@pytest.mark.parametrize(
    ("adapter", "trains_the_encoder"),
    [
        ({"target_modules": ".*vision_model.*q_proj"}, True),
        ({"target_modules": "all-linear", "exclude_modules": ".*vision_model.*"}, False),
    ],
)
def test_an_adapter_on_the_encoder_alone_or_on_all_else(adapter, trains_the_encoder):
    trainer = vision_trainer(peft_config=adapter, prompts_per_batch=6, token_budget=25)
    assert trainer.train()[0]["grad_norm"] > 0
    trained = [name for name, parameter in trainer.model.named_parameters() if parameter.requires_grad]
    assert {"vision_model" in name for name in trained} == {trains_the_encoder}


def test_another_reference_model_sees_the_pictures():
    def kl(reference):
        return vision_trainer(objective=Objective(beta=0.1), ref_model=reference, prompts_per_batch=6).train()[0]["kl"]

    other = tiny_vision_model()[0]
    assert kl(other) < 1e-8
    other.model.connector.modality_projection.proj.weight.data *= -1
    assert kl(other) > 1e-3
    with pytest.raises(GroupwiseError, match="must read the policy's pictures"):
        kl(tiny_model(vocab_size=64))


def test_stored_conversations_with_pictures_are_refused(tmp_path):
    vision_trainer(output_dir=tmp_path, prompts_per_batch=6).train()
    model, processor = tiny_vision_model()
    for stored in (tmp_path / "rollouts.jsonl", [picture_rows()[1] | {"completion": "a"}]):
        with pytest.raises(GroupwiseError, match="stored conversations must be text"):
            Trainer(model, conversations=stored, tokenizer=processor)


@pytest.mark.real_model
@pytest.mark.slow
def test_smolvlm(tmp_path):
    name, row = "HuggingFaceTB/SmolVLM-256M-Instruct", {"prompt": "What is it?", "images": [picture(0, (90, 60))]}
    settings = {"prompts_per_batch": 1, "group_size": 2, "max_new_tokens": 6, "temperature": 1.5, "learning_rate": 0}
    config = TrainConfig(steps=1, **settings, processor_kwargs={"do_image_splitting": False}, output_dir=tmp_path)
    trainer = Trainer(name, [row], vowels, objective="grpo", config=config)
    (step,) = trainer.train()
    assert isinstance(trainer._run.models.parallel.policy, TreePolicy)
    assert step["grad_norm"] > 0
    assert step[GAP] < 1e-3
    rollout, processor = saved_rollouts(tmp_path)[0], AutoProcessor.from_pretrained(name, do_image_splitting=False)
    with torch.no_grad():
        want = alone_with_pictures(trainer.model, processor, row, rollout["completion_ids"], 1.5)
    assert rollout["logps"] == pytest.approx(want.tolist(), abs=1e-3)
