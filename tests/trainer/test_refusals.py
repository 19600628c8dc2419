"""Bad input gets one clear error before the weights are loaded."""

import asyncio
import shutil

import pytest

from groupwise import GroupwiseError, Objective, TrainConfig, Trainer
from tests.tiny import rows, tiny_model, tiny_tokenizer, tiny_trainer, vowels


@pytest.fixture(scope="module")
def no_weights(tmp_path_factory):
    """A model's folder without its weights: an error about anything else was raised before they were needed."""
    folder = tmp_path_factory.mktemp("model")
    tiny_model().config.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Cannot load the model.*The folder does not hold one"),
        ({"model": "./no/such/folder"}, "Cannot load the model './no/such/folder'. It is not a folder"),
        ({"model": 7}, "model must be a hub id"),
        ({"model": tiny_model()}, "needs tokenizer="),
        ({"data": "missing.jsonl"}, "no data file 'missing.jsonl'"),
        ({"data": []}, "no rows"),
        ({"data": ["a prompt"]}, "row 1 is a str"),
        ({"data": [*rows(), {"question": "a"}]}, "row 9 has no column 'prompt'"),
        ({"rewards": ["vowels"]}, "rewards must be a function"),
        ({"rewards": lambda completion, answer: 0}, "needs 'answer', and data, row 1 has no such column"),
        ({"rewards": lambda completion: "1"}, r"returned '1' \(str\)"),
        ({"rewards": lambda completions: [1.0]}, "returned 1 values for 8 completions"),
        ({"rewards": lambda completion: int(completion)}, "raised ValueError.*This was a trial"),
        ({"objective": "ppo"}, "Unknown preset 'ppo'"),
        ({"objective": Objective(reward_weights=[1, 2])}, "2 values for 1 rewards"),
        ({"config": {"steps": 1}}, "must be a TrainConfig"),
        ({"config": TrainConfig(group_size=1)}, "group_size=1 every advantage is 0"),
        ({"config": TrainConfig(max_prompt_length=2)}, "Every prompt is too long"),
        ({"config": TrainConfig(max_new_tokens=512)}, "leaves no room for a prompt"),
        ({"config": TrainConfig(stop_token_ids=[48])}, "ids end at 47"),
        ({"config": TrainConfig(device="tpu")}, "no device 'tpu' here. Available: cpu"),
        ({"config": TrainConfig(output_dir=f"{__file__}/run")}, "is not a folder"),
        ({"callbacks": [lambda: None]}, "each take a step's metrics"),
        ({"callbacks": [asyncio.sleep]}, "not async"),
        ({"callbacks": print}, "callbacks must be a list"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_arguments(no_weights, arguments, message):
    with pytest.raises(GroupwiseError, match=message):
        Trainer(**{"model": no_weights, "data": rows(), "rewards": vowels} | arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"num_generations": 4}, "Use group_size"),
        ({"beta": 0.1}, "belongs to the objective"),
        ({"steps": 0}, "steps must be a whole number of at least 1"),
        ({"steps": 2.5}, "whole number"),
        ({"steps": True}, "whole number"),
        ({"temperature": 0}, "above 0 for training"),
        ({"top_p": 0}, "top_p must be above 0 and at most 1"),
        ({"stop_strings": [""]}, "not empty"),
        ({"lr_scheduler_type": "step"}, "Accepted: constant, linear, cosine"),
        ({"steps_per_generation": 65}, "cannot share out 64 completions"),
    ],
)
def test_config(options, message):
    with pytest.raises(GroupwiseError, match=message):
        TrainConfig(**options)


def test_damaged_weights(no_weights, tmp_path):
    shutil.copytree(no_weights, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_text("a pointer in place of the weights")
    with pytest.raises(GroupwiseError, match="Its weights are damaged"):
        Trainer(tmp_path, rows(), vowels)


def test_a_model_with_nothing_to_train():
    with pytest.raises(GroupwiseError, match="No parameter of the model requires a gradient"):
        tiny_trainer(tiny_model().requires_grad_(False))


def test_a_folder_that_holds_a_run_is_left_alone(tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    first, second = tiny_trainer(output_dir=tmp_path), tiny_trainer(output_dir=tmp_path)
    first.train()
    before = files()
    for attempt in (second.train, second.train, lambda: tiny_trainer(output_dir=tmp_path, seed=1)):
        with pytest.raises(GroupwiseError, match="already holds a run"):
            attempt()
    assert files() == before


def test_evaluate_and_save(tmp_path):
    trainer = tiny_trainer()
    with pytest.raises(GroupwiseError, match="Unknown success_reward 'vowel'"):
        trainer.evaluate(rows(), success_reward="vowel")
    with pytest.raises(GroupwiseError, match="Did you mean 'temperature'"):
        trainer.evaluate(rows(), temprature=0)
    (tmp_path / "taken").touch()
    with pytest.raises(FileExistsError):
        trainer.save(tmp_path / "taken")
