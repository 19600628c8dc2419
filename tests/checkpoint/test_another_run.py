"""A folder's run is continued only by itself, and what it has finished or learnt is never overwritten."""

import shutil
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model

from groupwise import GroupwiseError, Objective
from groupwise.learner.optimizer import Optimizer
from tests.checkpoint.test_checkpoints import contents
from tests.rollout.test_conversations import rivals, stored
from tests.runs import kept_steps, stopped
from tests.tiny import TEMPLATE, rows, tiny_model, tiny_tokenizer, tiny_trainer, weights
from tests.tiny_vision import picture, vision_trainer


def scored(completion, number):
    return len(completion) + number


make = partial(tiny_trainer, steps=4, rewards=scored)


def assert_refused(folder, message, make=make, **options):
    before = contents(folder)
    with pytest.raises(GroupwiseError, match=f"already holds a run .*{message}"):
        make(output_dir=folder, **options)
    assert contents(folder) == before


def test_a_loaded_model_must_have_the_first_or_the_latest_weights(tmp_path):
    wide = partial(tiny_model, intermediate_size=200)  # larger than the sample that older checkpoints hold
    stopped(make, 1, model=(trained := wide()), output_dir=tmp_path)
    edited = wide()
    edited.model.layers[0].mlp.up_proj.weight.data[0, 1] += 1e-3
    for other in (wide(seed=1), edited):
        before = weights(other)
        assert_refused(tmp_path, "neither those nor the run's latest", model=other)
        assert torch.equal(weights(other), before)
    stopped(make, 2, model=trained, output_dir=tmp_path)
    assert len(make(wide(), output_dir=tmp_path).history) == 2


def with_a_new_adapter(**settings):
    return get_peft_model(tiny_model(), LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"], **settings))


def with_added_tokens():
    (model := tiny_model()).resize_token_embeddings(52, mean_resizing=False)
    return model


@pytest.mark.parametrize("built", [with_a_new_adapter, with_added_tokens])
def test_weights_that_are_drawn_anew_at_each_start_are_no_difference(tmp_path, built):
    stopped(make, 1, model=(first := built()), output_dir=tmp_path)
    assert torch.equal(weights(make(built(), output_dir=tmp_path).model), weights(first))
    if built is with_a_new_adapter:
        assert_refused(tmp_path, "other weights", model=built(lora_alpha=64))


def test_another_ref_model_of_the_same_name(tmp_path):
    with_kl = partial(make, objective=Objective(beta=0.1))
    stopped(with_kl, 1, ref_model=tiny_model(seed=1), output_dir=tmp_path)
    assert_refused(tmp_path, "ref_model has other weights", with_kl, ref_model=tiny_model(seed=2))
    assert len(with_kl(ref_model=tiny_model(seed=1), output_dir=tmp_path).history) == 1


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (torch.optim.SGD, {"lr": 0.1, "momentum": 0.5}, r"momentum is \[0.9\] there and \[0.5\] here"),
        (torch.optim.SGD, {"lr": 0.2, "momentum": 0.9}, r"lr is \[0.1\] there and \[0.2\] here"),
        (torch.optim.RMSprop, {"lr": 0.1, "momentum": 0.9}, "class is 'SGD' there and 'RMSprop' here"),
    ],
)
def test_other_optimizer_settings(tmp_path, kind, settings, message):
    first = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    stopped(make, 1, optimizer=lambda each: first(each), learning_rate=1e-6, output_dir=tmp_path)
    assert_refused(tmp_path, message, optimizer=lambda each: kind(each, **settings), learning_rate=1e-6)


@pytest.mark.parametrize("row", range(0, 8, 3))
def test_an_edited_answer_whether_or_not_it_has_been_used(tmp_path, row):
    stopped(make, 1, output_dir=tmp_path)
    data = rows()
    data[row]["number"] = 99
    assert_refused(tmp_path, "differs in its column 'number'", data=data)
    assert (
        len(make(data=[each | {"note": "no reward reads this"} for each in rows()], output_dir=tmp_path).history) == 1
    )


def test_a_stream_with_other_prompts_or_answers(tmp_path):
    stopped(make, 1, data=iter(rows()), output_dir=tmp_path)
    assert_refused(tmp_path, "differs in its prompts", data=iter(rows()[::-1]))
    assert_refused(tmp_path, "differs in its prompts", data=iter(rows(1)))
    assert_refused(tmp_path, "column 'number'", data=iter([row | {"number": 5} for row in rows()]))


def test_another_chat_template_or_tokenizer(tmp_path):
    stopped(make, 1, use_chat_template=True, output_dir=tmp_path)
    other = tiny_tokenizer(chat_template=TEMPLATE.replace(":", "?"))
    assert_refused(tmp_path, "differs in its chat template", use_chat_template=True, tokenizer=other)
    assert_refused(tmp_path, "differs in its tokenizer", use_chat_template=True, tokenizer=tiny_tokenizer(adds="$A"))


def test_another_picture_and_other_stored_rewards(tmp_path):
    stopped(vision_trainer, 1, data=[{"prompt": "a", "image": picture(0)}], output_dir=tmp_path / "pictures")
    other = picture(0).point(lambda value: 255 - value)
    assert_refused(tmp_path / "pictures", "its pictures", vision_trainer, data=[{"prompt": "a", "image": other}])
    stored(rivals("reward", 1, 0), output_dir=tmp_path / "stored", learning_rate=1).train()
    assert_refused(tmp_path / "stored", "its rewards", partial(stored, rivals("reward", 0, 1), learning_rate=1))


@pytest.mark.parametrize(("second", "best"), [(100, 1), (50, 4)])
def test_other_held_out_data_picks_the_best_anew(tmp_path, second, best):
    def falling(completions, number, trainer_state):
        return [
            len(text) if n < 50 else n - trainer_state.global_step for text, n in zip(completions, number, strict=True)
        ]

    def resumed(number, **options):
        held_out = [{"prompt": "a", "number": number}]
        return make(rewards=falling, evaluate=held_out, eval_steps=1, steps=8, output_dir=tmp_path, **options)

    stopped(partial(resumed, 100), 3)
    stopped(partial(resumed, second), 5)
    resumed(second).train()
    assert kept_steps(tmp_path) == [best, 5, 8]


@pytest.mark.parametrize("finished", [False, True])
def test_a_run_whose_checkpoints_were_deleted_does_not_start_again(tmp_path, finished):
    constant = partial(make, lr_scheduler_type="constant")
    constant(output_dir=tmp_path).train() if finished else stopped(constant, 2, output_dir=tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    if finished:
        (tmp_path / ".checkpointed").unlink()  # which older runs lack
    assert_refused(tmp_path, "no checkpoint to continue from", constant, steps=9)


@pytest.mark.parametrize("value", [torch.nan, 3e18], ids=["NaN", "finite, with NaN log-probs"])
def test_a_model_that_has_diverged_is_never_saved(tmp_path, monkeypatch, value):
    def step(self):
        usual(self)
        if self._schedule.last_epoch == 1:
            for layer in trainer.model.model.layers:
                layer.mlp.up_proj.weight.data[0, 0] = layer.mlp.gate_proj.weight.data[0, 0] = value
                layer.mlp.down_proj.weight.data[0, 0] = value

    usual, trainer = Optimizer._step, make(output_dir=tmp_path, save_steps=1, save_total_limit=1, steps=2)
    monkeypatch.setattr(Optimizer, "_step", step)
    for attempt in (trainer.train, partial(trainer.save, tmp_path / "model")):
        with pytest.raises(GroupwiseError, match="no longer finite, so it was not saved"):
            attempt()
    assert kept_steps(tmp_path) == [1] and not (tmp_path / "model").exists()
    trainer.save(tmp_path / "model", step=1)
