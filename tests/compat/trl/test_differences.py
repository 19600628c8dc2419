"""Each intended difference of docs/migrating.md, shown beside TRL."""

import math

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TrainerCallback

from groupwise import GroupwiseError, GroupwiseWarning
from tests.compat.trl.sides import apart, column, first_prompt, gap, ours, spread, theirs, trained, trainer_of
from tests.tiny import BOS, rows, tiny_model, tiny_tokenizer, weights

# Without momentum or clipping, a step is the gradient.
ONE_GRADIENT = {"optim": "sgd", "max_grad_norm": 0, "max_steps": 1, "learning_rate": 0.1}
IN_TWO = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}


def both(model, *reward_funcs, **options):
    return [trained(side, model, *reward_funcs, **options) for side in (ours, theirs())]


@pytest.mark.parametrize(
    "options", [{"loss_type": "bnpo"}, {"top_entropy_quantile": 0.3}, {"entropy_coef": 5.0}], ids=lambda each: min(each)
)
def test_accumulation_changes_nothing_here(tiny, options):
    (_, whole), (_, theirs_whole) = both(tiny, **ONE_GRADIENT | options)
    (_, split), (_, theirs_split) = both(tiny, **ONE_GRADIENT | options | IN_TWO)
    assert torch.equal(split, whole)
    assert apart(whole, theirs_whole) < 0.01 < apart(theirs_split, theirs_whole)


def test_the_router_loss_spans_the_step(tmp_path):
    tiny_model("mixtral").save_pretrained(folder := tmp_path / "experts")
    tiny_tokenizer().save_pretrained(folder)
    assert gap(str(folder), **ONE_GRADIENT | IN_TWO, router_aux_loss_coef=5.0) > 0.01


def test_a_token_mean_counts_the_tokens_of_its_own_step(tiny, monkeypatch):
    monkeypatch.setattr(f"{theirs().GRPOTrainer.__module__}.shuffle_sequence_dict", lambda batch: batch)
    (trainer, change), (_, other) = both(tiny, **ONE_GRADIENT, per_device_train_batch_size=4, steps_per_generation=2)
    batch = trainer._native.internals.trainer._run.state.pending.batch
    share = float(batch.mask[:4].sum() / (batch.mask.sum() / 2))
    assert abs(share - 1) > 0.05
    assert apart(change * share, other) < 1e-3


def test_a_step_keeps_its_groups_whole(tiny):
    options = ONE_GRADIENT | {"per_device_train_batch_size": 4, "loss_type": "grpo"}
    (_, first_half), (_, shuffled_half) = both(tiny, **options, steps_per_generation=2)
    assert apart(first_half, trained(ours, tiny, **options)[1]) < 1e-4 < 0.1 < apart(first_half, shuffled_half)


def test_a_step_that_spans_generations_is_one_batch(tiny):
    options = ONE_GRADIENT | IN_TWO | {"scale_rewards": "batch", "loss_type": "grpo"}
    (_, spanning), (_, other) = both(tiny, **options, steps_per_generation=1)
    assert torch.equal(spanning, trained(ours, tiny, **options)[1])
    assert apart(spanning, other) > 0.01


def test_masked_completions_do_not_count_as_rows(tiny):
    (trainer, change), (_, other) = both(tiny, **ONE_GRADIENT, loss_type="grpo", mask_truncated_completions=True)
    live = 1 - column(trainer, "completions/clipped_ratio")[0]
    assert live < 1
    assert apart(change * live, other) < 1e-3


def test_the_corrected_kl_uses_token_ratios_at_sequence_level(tiny):
    options = ONE_GRADIENT | {"importance_sampling_level": "sequence", "loss_type": "grpo", "beta": 1.0, "max_steps": 2}
    assert gap(tiny, **options, use_bias_correction_kl=False) < 0.01 < gap(tiny, **options)


def test_cispo_does_not_cap_its_weights_at_epsilon(tiny):
    (_, change), (_, other) = both(tiny, **ONE_GRADIENT, loss_type="cispo")
    assert apart(change * 0.2, other) < 1e-3


def test_vespo_warns_of_a_level_and_sequence_token_works(tiny):
    with pytest.warns(GroupwiseWarning, match="sums the log-ratios"):
        trainer_of(ours, tiny, loss_type="vespo", importance_sampling_level="sequence")
    options = ONE_GRADIENT | {"loss_type": "grpo", "num_iterations": 2, "max_steps": 2}
    _, by_token = trained(ours, tiny, **options, importance_sampling_level="sequence_token")
    assert apart(by_token, trained(theirs(), tiny, **options, importance_sampling_level="sequence")[1]) < 1e-3
    with pytest.raises(ValueError, match="sequence_token"):
        trained(theirs(), tiny, importance_sampling_level="sequence_token")


def test_a_ratio_that_overflows_leaves_the_weights_finite(tiny):
    def sharpened(side):
        model = AutoModelForCausalLM.from_pretrained(tiny)
        model.lm_head.weight.data *= 100

        class Flatten(TrainerCallback):
            def on_optimizer_step(self, args, state, control, **_):
                model.lm_head.weight.data /= 100

        trainer = trainer_of(side, model, callbacks=[Flatten()], num_iterations=2)
        trainer.train()
        return bool(weights(model).isfinite().all())

    assert [sharpened(ours), sharpened(theirs())] == [True, False]


def test_equal_rewards_teach_nothing(tiny):
    def norms(side):
        trainer = trainer_of(side, tiny, lambda prompts, **_: [0.7] * len(prompts), num_generations=8, max_steps=1)
        trainer.train()
        return column(trainer, "grad_norm")[0], column(trainer, "entropy")[0]

    (norm, entropy), (their_norm, their_entropy) = norms(ours), norms(theirs())
    assert norm == 0 < their_norm
    assert entropy == pytest.approx(their_entropy)


def test_gdpo_follows_scale_rewards(tiny):
    assert gap(tiny, **ONE_GRADIENT, multi_objective_aggregation="normalize_then_sum", scale_rewards="none") > 0.01


def test_a_metric_has_one_definition(tiny):
    def half_tied(completion_ids, **_):
        return [0, 0, 0, 0, *spread(completion_ids)[4:]]

    options = {"scale_rewards": "batch", "importance_sampling_level": "sequence", "epsilon": 0.01, "num_iterations": 2}
    (trainer, change), (peer, other) = both(tiny, [half_tied, lambda **k: [0] * 8, lambda **k: [1] * 8], **options)
    assert apart(change, other) < 0.01
    assert [column(each, "frac_reward_zero_std")[0] for each in (trainer, peer)] == [0.5, 0]
    rows_clipped, tokens_clipped = (8 * column(each, "clip_ratio/region_mean")[1] for each in (peer, trainer))
    assert rows_clipped == round(rows_clipped) != pytest.approx(tokens_clipped)
    assert [column(trainer, f"rewards/<lambda>{end}/mean")[0] for end in ("", "_2")] == [0, 1]
    assert column(peer, "rewards/<lambda>/mean")[0] == 0.5


def test_dropout_is_off(tiny):
    def changes(side):
        return [trained(side, tiny, peft_config=LoraConfig(lora_dropout=p), **ONE_GRADIENT)[1] for p in (0.0, 0.5)]

    assert apart(*changes(ours)) == 0 < 0.1 < apart(*changes(theirs()))


def test_the_reference_is_the_model_as_it_was_given(tiny):
    def first_kl(side):
        model = AutoModelForCausalLM.from_pretrained(tiny)
        model.lm_head.weight.data *= 2
        return column(trained(side, model, beta=0.1, max_steps=1)[0], "kl")[0]

    assert first_kl(ours) < 1e-6 < 0.1 < first_kl(theirs())


def test_half_precision_weights_are_trained_and_saved_in_float32(tiny):
    def moved(side):
        trainer = trainer_of(side, tiny, model_init_kwargs={"dtype": "bfloat16"}, learning_rate=1e-6, max_steps=1)
        before = weights(trainer.model)
        trainer.train()
        trainer.save_model("saved")
        return float((weights(trainer.model) != before).float().mean()), load_file("saved/model.safetensors")[
            "lm_head.weight"
        ].dtype

    (share, dtype), (their_share, their_dtype) = moved(ours), moved(theirs())
    assert their_share < 0.1 < 0.9 < share
    assert (dtype, their_dtype) == (torch.float32, torch.bfloat16)
    assert [side.GRPOConfig(use_cpu=True).bf16 for side in (ours, theirs())] == [False, True]


@pytest.mark.parametrize(
    ("prompt", "here", "there"),
    [
        ("<s>a", "<s>a", "<s><s>a"),
        ([{"role": "assistant", "content": "so"}], "<s>assistant:so", "<s>assistant:so</s>assistant:"),
    ],
    ids=["one BOS", "a last assistant message is continued"],
)
def test_prompts(tiny, prompt, here, there):
    trainers = [
        trainer_of(side, tiny, train_dataset=Dataset.from_list([{"prompt": prompt}] * 2), rollout_func=None)
        for side in (ours, theirs())
    ]
    token_ids = [list(first_prompt(trainers[0]).token_ids), trainers[1]._tokenize_prompts([prompt])[0][0]]
    assert tiny_tokenizer().decode(token_ids) == [here, there]
    assert token_ids[0][0] == BOS


def test_a_prompt_without_room_is_skipped_and_too_few_rows_are_an_error(tiny):
    seen = set()

    def note(number, **_):
        seen.update(number)
        return [0] * len(number)

    long = Dataset.from_list([{"prompt": "x" * 510, "number": 9}, *rows(3)])
    with pytest.warns(GroupwiseWarning, match="as too long"):
        trainer_of(ours, tiny, note, train_dataset=long, rollout_func=None).train()
    assert 9 not in seen
    trainer_of(theirs(), tiny, note, train_dataset=long, rollout_func=None, max_completion_length=3).train()
    assert 9 in seen

    with pytest.raises(GroupwiseError, match="has 1 rows, and one generation takes 2"):
        trainer_of(ours, tiny, train_dataset=long.select([1]))
    assert trainer_of(theirs(), tiny, train_dataset=long.select([1])).train().global_step == 0


def test_the_same_seed_draws_other_completions(tiny):
    def drawn(side):
        seen = []
        trained(side, tiny, lambda **k: seen.append(k["completion_ids"]) or spread(**k), rollout_func=None, max_steps=1)
        return seen

    assert drawn(ours) == drawn(ours) != drawn(theirs())


def test_held_out_metrics_span_the_set_and_carry_its_name(tiny):
    held_out = {"first": Dataset.from_list(rows(4))}
    own, other = (trainer_of(s, tiny, lambda number, **_: number).evaluate(held_out) for s in (ours, theirs()))
    assert set(own) > set(other) - {"eval_first_model_preparation_time"}
    assert own["eval_first_reward"] == own["eval_reward"] == other["eval_reward"] == 1.5
    assert own["eval_reward_std"] == pytest.approx(math.sqrt(20 / 15))
    assert other["eval_reward_std"] == pytest.approx(math.sqrt(2 / 7))


def test_resuming_is_exact_in_any_epoch_and_between_passes(tiny):
    options = {"train_dataset": Dataset.from_list(rows(4)), "num_iterations": 2, "max_steps": 7}
    options |= {"save_strategy": "steps", "save_steps": 5}

    def resumed_gap(side):
        unbroken, change = trained(side, tiny, **options, output_dir=side.__name__)
        trainer = trainer_of(side, tiny, **options, output_dir=side.__name__)
        trainer.train(f"{side.__name__}/checkpoint-5")
        return float((weights(trainer.model) - weights(unbroken.model)).norm() / change.norm())

    assert resumed_gap(ours) == 0 < 0.01 < resumed_gap(theirs())
    with pytest.raises(GroupwiseError, match="TRL wrote it.*Pass it as the model"):
        trainer_of(ours, tiny, **options).train("trl/checkpoint-5")
