"""A run that has nothing to learn from stops, with a checkpoint and the cause."""

import sqlite3
from itertools import count

import pytest
import torch

from groupwise import GroupwiseError
from groupwise.rewards import judge
from groupwise.trainer import stalls
from tests.chats import chat_trainer, follow_scripts
from tests.envs.test_tools import ROWS, call, length
from tests.processes import free_port
from tests.runs import kept_steps
from tests.tiny import EOS, Echo, tiny_model, tiny_trainer

pytestmark = pytest.mark.filterwarnings("ignore::groupwise.GroupwiseWarning")
FORTY = {"prompts_per_batch": 5, "group_size": 8, "steps": 50, "max_new_tokens": 2}


def never_stopping():
    model = tiny_model("phi")
    model.lm_head.bias.data[EOS] = -100
    return {"model": model, "objective": "dapo", "stop_token_ids": ()}


def failing():
    numbers = count(1)

    def flaky(completions):
        raise OSError(f"failure {next(numbers)}")

    return {"rewards": flaky, "on_reward_error": "unscored", "check_rewards": False}


def overflowing():
    model = tiny_model()
    model.lm_head.weight.register_hook(
        lambda gradient: gradient * torch.inf if model.lm_head.weight.grad is not None else None
    )
    return {"model": model}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (never_stopping, "Of the last 200 completions, 200 were cut off and masked.* Raise max_new_tokens"),
        (failing, "last 200 completions were all unscored.* Reward 'flaky' raised OSError: failure 1 "),
        (lambda: {"rewards": lambda completion: None}, "Every reward returned None"),
        (overflowing, "gradient of the last 200 completions was not finite"),
    ],
)
def test_after_200_useless_completions(tmp_path, options, message):
    with pytest.raises(GroupwiseError, match=message):
        tiny_trainer(output_dir=tmp_path, **FORTY | options()).train()
    assert kept_steps(tmp_path) == [5]


def test_a_dead_judge_also_in_the_last_step():
    dead = judge(f"http://127.0.0.1:{free_port()}/v1", "grader", concurrency=200)
    options = FORTY | {"steps": 1, "group_size": 40, "on_reward_error": "unscored"}
    with pytest.raises(GroupwiseError, match="learning nothing.* the judge at .* did not answer"):
        tiny_trainer(rewards=dead, check_rewards=False, **options).train()


def test_episodes_that_fail(monkeypatch):
    class Breaking(Echo):
        def step(self, action):
            return None, 1 / (not trainer.history), True

    monkeypatch.setattr(stalls, "LIMIT", 16)
    trainer = tiny_trainer(environment=Breaking, on_reward_error="unscored", steps=9)
    with pytest.raises(GroupwiseError, match="last 16 .* An episode ended because its environment raised ZeroDiv"):
        trainer.train()


def test_one_useful_completion_starts_the_count_again():
    def rarely(completions, trainer_state):
        return [1.0 if trainer_state.global_step % 5 == 4 and not place else None for place in range(len(completions))]

    assert len(tiny_trainer(rewards=rarely, **FORTY | {"steps": 12}).train()) == 12


def with_tools(monkeypatch, tmp_path, *tools):
    monkeypatch.setattr(stalls, "LIMIT", 4)
    follow_scripts(monkeypatch, ["".join(call(tool.__name__, text="x") for tool in tools), "Done."])
    config = {"steps": 3, "max_new_tokens": 250, "output_dir": tmp_path}
    return chat_trainer(ROWS, length, tools=list(tools), config=config)


def test_a_tool_whose_every_call_raises(monkeypatch, tmp_path):
    def query(text: str) -> list:
        return connection.execute("select 1").fetchall()

    def echo(text: str) -> str:
        return text

    connection = sqlite3.connect(":memory:")
    with pytest.raises(GroupwiseError, match="last 4 calls to the tool 'query'.* ProgrammingError: SQLite objects"):
        with_tools(monkeypatch, tmp_path, query, echo).train()
    assert kept_steps(tmp_path) == [2]


def test_a_tool_may_reject_bad_arguments_for_ever(monkeypatch, tmp_path):
    def number(text: str) -> int:
        return int(text)

    def look_up(text: str) -> int:
        return {}[text]

    def increase(text: str) -> int:
        return text + 1

    history = with_tools(monkeypatch, tmp_path, number, look_up, increase).train()
    assert [step["tools/failure_frequency"] for step in history] == [1, 1, 1]
