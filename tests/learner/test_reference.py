"""Another model, or a moving average, as the reference policy."""

import json

import pytest
import torch

from groupwise import GroupwiseError, Objective
from tests.tiny import alone, tiny_model, tiny_tokenizer, tiny_trainer, weights

KL = Objective(beta=0.1, kl_estimator="k1")


@pytest.mark.parametrize("kind", ["qwen3", "bloom"])
def test_the_kl_is_measured_against_another_model(tmp_path, kind):
    other = tiny_model(kind, seed=1)
    (step,) = tiny_trainer(objective=KL, ref_model=other, steps=1, token_budget=30, output_dir=tmp_path).train()
    groups = [json.loads(line) for line in (tmp_path / "rollouts.jsonl").read_text().splitlines()]
    gaps = [
        torch.tensor(rollout["logps"]) - alone(other, group["prompt_ids"], rollout["completion_ids"])[0]
        for group in groups
        for rollout in group["rollouts"]
    ]
    assert step["kl"] == pytest.approx(torch.cat(gaps).mean().item(), abs=1e-4)


def test_a_moving_average_moves_at_its_steps_only():
    seen = []
    options = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.25}

    def note(_):
        seen.append((weights(trainer.model), weights(trainer._run.learner.reference.model)))

    trainer = tiny_trainer(objective=KL, steps=5, callbacks=[note], **options)
    average = weights(trainer.model)
    trainer.train()
    for step, (policy, reference) in enumerate(seen, start=1):
        average = 0.75 * average + 0.25 * policy if step % 2 == 0 else average
        torch.testing.assert_close(reference, average)
    assert len(seen) == 5


def test_a_reference_with_other_tokens_is_refused(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["new"])
    tokenizer.save_pretrained(tmp_path)
    tiny_model().save_pretrained(tmp_path)
    with pytest.raises(GroupwiseError, match="has another tokenizer"):
        tiny_trainer(objective=KL, ref_model=tmp_path)


SYNC = {"sync_ref_model": True, "ref_model_sync_steps": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda model: {"ref_model": tiny_model(), "objective": "grpo"}, "ref_model has no effect without .* beta"),
        (lambda model: SYNC | {"objective": "grpo"}, "sync_ref_model has no effect without .* beta"),
        (lambda model: SYNC | {"ref_model": tiny_model()}, "takes no ref_model"),
        (lambda model: {"ref_model": model}, "is the model being trained"),
        (lambda model: {"ref_model": tiny_model(max_position_embeddings=64)}, "reads only 64 tokens"),
        (lambda model: {"ref_model_mixup_alpha": 0.5}, "without sync_ref_model"),
        (lambda model: {"sync_ref_model": True}, "would never move within 2 steps"),
    ],
)
def test_a_reference_option_that_cannot_take_effect_is_refused(arguments, message):
    model = tiny_model()
    with pytest.raises(GroupwiseError, match=message):
        tiny_trainer(model, **{"objective": KL} | arguments(model))
