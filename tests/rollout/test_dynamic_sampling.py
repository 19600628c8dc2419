"""Dynamic sampling: tied groups make way for the next prompts'."""

import json

import pytest
import torch

from groupwise import GroupwiseError, GroupwiseWarning
from tests.learner.test_update import check
from tests.tiny import rows, tiny_trainer, weights

IN_ORDER = {"shuffle_dataset": False, "check_rewards": False, "prompts_per_batch": 3, "group_size": 2}


def every_third_has_signal(number, log_extra):
    """A group with signal has the mean 0.5, and a tied one has 1."""
    if number[0] == 0:
        log_extra("first", number)
    return [index % 2 if each % 3 == 0 else 1 for index, each in enumerate(number)]


def saved(folder):
    return [json.loads(line) for line in (folder / "rollouts.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("rounds", "kept", "drawn", "left_tied"), [(1, [0, 3, 4], 5, 1), (2, [0, 3, 5], 6, 1), (9, [0, 3, 6], 7, 0)]
)
def test_tied_groups_are_replaced_and_the_logged_reward_is_from_before(tmp_path, rounds, kept, drawn, left_tied):
    options = IN_ORDER | {"resample_rounds": rounds, "output_dir": tmp_path}
    step, _ = tiny_trainer(data=rows(30), rewards=every_third_has_signal, **options).train()
    groups = saved(tmp_path)
    assert [group["source"] for group in groups[:3]] == [f"data, row {number + 1}" for number in kept]
    assert [group["rollouts"][0]["extras"]["first"] for group in groups[:3]] == [0, None, None]
    assert (step["groups/replaced"], step["groups/left_tied"], step["epoch"]) == (drawn - 3, left_tied, drawn / 30)
    assert step["reward"] == pytest.approx(1 - 0.5 * (3 - left_tied) / drawn)
    assert step["frac_reward_zero_std"] == pytest.approx(1 - (3 - left_tied) / drawn)
    assert min(int(group["source"].split()[-1]) for group in groups[3:]) > drawn


def test_the_update_is_the_plain_loops_on_the_kept_groups(tmp_path):
    history = check(tmp_path, "grpo", resample_rounds=8)
    assert all(step["groups/replaced"] > 0 == step["groups/left_tied"] for step in history)


def test_rewards_of_one_half_forever_end_in_a_message():
    with pytest.warns(GroupwiseWarning, match="gave 0.5 to every completion"):
        history = tiny_trainer(rewards=lambda completion: 0.5, resample_rounds=3).train()
    assert [(step["groups/replaced"], step["reward"]) for step in history] == [(6, 0.5)] * 2


@pytest.mark.filterwarnings("ignore:Reward")
def test_a_prompt_that_comes_again_gets_new_draws():
    seen = []
    options = {"resample_rounds": 3, "steps": 1, "prompts_per_batch": 1, "check_rewards": False}
    tiny_trainer(
        data=rows(1), rewards=lambda completions: seen.append(tuple(completions)) or [0] * 4, **options
    ).train()
    assert len(set(seen)) == 4


@pytest.mark.filterwarnings("ignore:The data ran out")
def test_a_stream_may_end_during_the_rounds():
    (step,) = tiny_trainer(data=iter(rows(4)), rewards=every_third_has_signal, resample_rounds=5, **IN_ORDER).train()
    assert (step["groups/replaced"], step["groups/left_tied"]) == (1, 1)


def test_an_interruption_between_rounds_changes_nothing():
    def interrupted_once(number, log_extra):
        if number[0] == 5 and not interruptions:
            interruptions.append(1)
            raise KeyboardInterrupt
        return every_third_has_signal(number, log_extra)

    interruptions = []
    straight, broken = (
        tiny_trainer(data=rows(30), rewards=reward, resample_rounds=9, **IN_ORDER)
        for reward in (every_third_has_signal, interrupted_once)
    )
    with pytest.raises(KeyboardInterrupt):
        broken.train()
    broken.train()
    straight.train()
    assert torch.equal(weights(broken.model), weights(straight.model))


def test_it_is_refused_for_groups_of_one():
    with pytest.raises(GroupwiseError, match="every group is tied"):
        tiny_trainer(group_size=1, resample_rounds=1)
