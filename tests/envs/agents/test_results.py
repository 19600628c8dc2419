"""What the rewards get of an agent's result, and what an agent's failure costs."""

import asyncio
from functools import partial
from itertools import count
from sys import executable
from threading import Event

import openai
import pytest

from groupwise import GroupwiseError, GroupwiseWarning, Objective
from groupwise.envs.agents.command import _result_in
from groupwise.trainer.stalls import LIMIT
from tests.envs.agents.policies import chatting, user
from tests.tiny import rows, tiny_trainer, vowels


def returning(*results):
    """An agent whose episodes each make a call, and then return or raise the next of `results`."""
    numbers = count()

    def play(base_url, api_key):
        result = results[next(numbers) % len(results)]
        if result != "no call":
            chatting(base_url, api_key)(user("hi"))
        if isinstance(result, BaseException):
            raise result
        return result

    return play


def scored(agent, rewards, size, **options):
    """Returns the rollouts with their scores, by their text and then the failed ones."""
    trainer = tiny_trainer(agent=agent, rewards=rewards, **options)
    (group,) = groups = trainer.sample(rows(1), group_size=size)
    scores = trainer.score(groups)
    pairs = zip(group.rollouts, scores.rows(), strict=True)
    return sorted(pairs, key=lambda pair: (pair[0].failed, pair[0].text)), trainer.prepare(groups, scores)


def test_the_agent_gets_what_it_names_and_no_column_replaces_its_key():
    got = []

    def play(base_url, api_key, model, prompt, question, seed, level, missing=7):
        got.append((model, prompt, question, level, missing, seed))
        level.append("changed")
        chatting(base_url, api_key)(user(question))

    data = [{"question": "q", "Level": [], "api_key": "theirs", "model": "theirs"}]
    trainer = tiny_trainer(agent=play, data=data, prompt_column="question")
    assert not any(each.failed for each in trainer.sample(data)[0].rollouts)
    assert got == [("groupwise", "q", "q", ["changed"], 7, got[0][-1])] * 4


def test_a_bare_value_is_an_answer_and_never_a_reward():
    with pytest.warns(GroupwiseWarning, match="returned None"):
        pairs, batch = scored(returning(7, 0.5, None, ["a"], {"city": "x"}), vowels, 5)
    assert [rollout.text for rollout, _ in pairs] == ["", "0.5", "7", '["a"]', '{"city": "x"}']
    assert [row for _, row in pairs] == [(vowels(rollout.text), None) for rollout, _ in pairs]
    assert "rewards/agent/mean" not in batch.metrics


def test_a_dicts_other_keys_reach_every_kind_of_reward():
    async def alone(completion, steps):
        return steps

    def batch(completions, steps, **_):
        return [len(text) + each for text, each in zip(completions, steps, strict=True)]

    def group(prompt, completions, steps, number):
        return [each - min(steps) + number for each in steps]

    results = [{"completion": "a" * n, "reward": -n, "steps": 10 * n, "number": 0} for n in (1, 2)]
    objective = Objective.preset("grpo", reward_weights=[1, 0, 0])
    pairs, batch = scored(returning(*results), [alone, batch, group], 2, objective=objective)
    assert [row for _, row in pairs] == [(10, 11, 0, -1), (20, 22, 10, -2)]
    assert batch.metrics["reward"] == 13.5 and batch.metrics["rewards/agent/mean"] == -1.5


def test_rewards_that_start_early_tell_equal_tokens_apart_by_their_results():
    async def own(completion, steps):
        return steps

    trainer = tiny_trainer(agent=returning(*({"completion": "", "steps": n} for n in range(8))), rewards=own)
    (group,) = groups = trainer.sample(rows(1), group_size=8, temperature=0, start_rewards=True)
    assert trainer.score(groups).by_reward["own"] == [each.result.columns["steps"] for each in group.rollouts]


def test_a_key_that_neither_the_row_nor_the_agent_has_is_named():
    with pytest.raises(GroupwiseError, match="needs 'steps', .* nor did the agent return that key"):
        scored(returning("a"), lambda completion, steps: 0, 2)


@pytest.mark.parametrize(
    ("result", "error"),
    [
        (KeyError("lost"), "raised KeyError: 'lost'"),
        (SystemExit(3), "raised SystemExit"),
        ("no call", "made no call"),
        (("48", 1.0), "which is no answer"),
        ({"messages": [object()]}, "which is no answer"),
        (openai.types.CompletionUsage(completion_tokens=4, prompt_tokens=8, total_tokens=12), "which is no answer"),
        ({"completion": "a", "reward": "high"}, "the reward 'high'"),
        ({"completion": "a", "number": 99}, "the key 'number', which would hide"),
    ],
)
def test_failing_is_no_way_out(result, error):
    def empty(completion, completion_messages):
        return -5 if completion == "" == completion_messages[-1]["content"] else 1

    rewards = [empty, lambda completion, steps=0: steps, lambda completion: 3 if completion else None]
    others = [{"completion": text, "reward": reward, "steps": -4} for text, reward in (("a", 2), ("b", -1))]
    with pytest.warns(GroupwiseWarning, match=f"{error}.* scored as an empty answer"):
        pairs, batch = scored(returning(*others, result), rewards, 3, objective="dapo", stop_token_ids=range(3, 48))
    assert [row for _, row in pairs] == [(1, -4, 3, 2), (1, -4, 3, -1), (-5, -4, 0, -1)]
    row = [each.failed for each in batch.collected.scores.groups[0].rollouts].index(True)
    assert batch.advantages.argmin() == row and batch.mask[row].any() == (result != "no call")
    assert batch.metrics["episodes/failed"] == 1


def test_a_failure_hides_the_keys_among_the_agents_settings_and_names_a_limit_that_it_met(capsys):
    def play(base_url, api_key, search_api_key):
        chatting(base_url, api_key)(user("hi"), max_tokens=1)
        raise ValueError(f"{search_api_key} was refused")

    command = [executable, "-c", "import sys; sys.exit(f'{sys.argv[2]} was refused')", "--api-key", "Zq8-of-a-flag"]
    for agent in (partial(play, search_api_key="Zq8-of-a-setting"), {"command": command}):
        with pytest.warns(GroupwiseWarning):
            (group,) = tiny_trainer(agent=agent, stop_token_ids=()).sample(rows(1), group_size=1)
        error = group.rollouts[0].error
        assert "*** was refused" in error and "Zq8" not in capsys.readouterr().err
        assert ("max_new_tokens" in error) == callable(agent)


def test_without_a_prompt_column_a_reward_gets_what_the_agent_asked():
    trainer = tiny_trainer(
        agent=returning("a"), data=[{"number": 1}], rewards=lambda completion, prompt: prompt == "hi"
    )
    assert trainer.train()[0]["reward"] == 1


@pytest.mark.parametrize(
    ("output", "result"),
    [
        ("working on 48\n\n", ""),
        ("log\n48", "48"),
        ('log\n{"reward": 1}\n\n', {"reward": 1}),
        ('{\n}\nlog\n{\n  "completion": {\n  }\n}\n', {"completion": {}}),
        ("log\n[1]\n", "[1]"),
    ],
)
def test_a_programs_result(output, result):
    assert _result_in(output) == result


def test_only_the_first_traceback_is_shown(capsys):
    with pytest.warns(GroupwiseWarning):
        history = tiny_trainer(agent=returning("a", ValueError("lost\x1b[2J"), "no call")).train()
    shown = capsys.readouterr().err
    assert shown.count("Traceback") == 1 and "raise result" in shown and "\x1b" not in shown
    assert all(step["grad_norm"] > 0 and step["episodes/failed"] for step in history)


@pytest.mark.parametrize("is_async", [False, True])
def test_an_agent_that_hangs_times_out_and_its_tokens_are_trained(is_async):
    numbers, released, cancelled = count(), Event(), Event()

    def play(base_url, api_key):
        chatting(base_url, api_key)(user("hi"))
        return released.wait() if next(numbers) and not is_async else {"reward": 1}

    async def hangs(base_url, api_key):
        result = await asyncio.to_thread(play, base_url, api_key)
        try:
            return result if next(turns) else await asyncio.Event().wait()
        except asyncio.CancelledError:
            cancelled.set()
            raise

    turns = count()
    with pytest.warns(GroupwiseWarning, match="ran past episode_timeout=2 seconds"):
        pairs, batch = scored(hangs if is_async else play, (), 2, episode_timeout=2)
    released.set()
    assert [row for _, row in pairs] == [(1,), (0,)] and pairs[1][0].finish_reason == "timeout"
    assert batch.mask.any(1).all() and (not is_async or cancelled.wait(30))


@pytest.mark.filterwarnings("ignore::groupwise.GroupwiseWarning")
def test_the_run_stops_when_whole_batches_fail():
    with pytest.raises(GroupwiseError, match="Every episode of the first batch failed. The agent made no call"):
        tiny_trainer(agent=returning("no call"), data=[{"number": 1}]).train()
    trainer = tiny_trainer(agent=returning("a", *["no call"] * 2 * LIMIT), steps=9, group_size=LIMIT // 4)
    with pytest.raises(GroupwiseError, match=f"last {LIMIT} completions .* The agent made no call"):
        trainer.train()
    assert len(trainer.history) == 3
