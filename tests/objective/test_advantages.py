import math

import pytest
import torch
from pytest import approx

from groupwise import GroupwiseError, Objective, compute_advantages, register_advantage


@pytest.mark.parametrize("scale_rewards", ["group", "batch", "none"])
@pytest.mark.parametrize("order", ["sum_then_normalize", "normalize_then_sum"])
def test_tied_groups_have_no_signal_although_the_batch_has_spread(scale_rewards, order):
    result = compute_advantages(
        [1] * 4 + [0] * 4, [0] * 4 + [1] * 4, scale_rewards=scale_rewards, multi_objective_aggregation=order
    )
    assert result.advantages.tolist() == [0] * 8
    assert result.metrics["frac_reward_zero_std"] == 1
    assert result.metrics["reward_std"] == approx(math.sqrt(2 / 7))


@pytest.mark.parametrize(
    "options", [{}, {"baseline": "leave_one_out"}, {"normalize_advantages": True}, {"std_epsilon": 0}]
)
def test_tied_and_lone_completions_get_exactly_zero(options):
    rewards = torch.tensor([0.1] * 7 + [5, 0.1, 0.2, 0.7], dtype=torch.float64)
    advantages = compute_advantages(rewards, [0] * 7 + [1, 2, 2, 2], **options).advantages
    assert advantages[:8].tolist() == [0] * 8
    assert advantages[8:].all()


@pytest.mark.parametrize("missing", [None, math.nan])
def test_unscored_is_not_zero(missing):
    result = compute_advantages([1, 0, missing, 1], [0] * 4, scale_rewards="none")
    assert result.advantages.tolist() == approx([1 / 3, -2 / 3, 0, 1 / 3])
    assert (result.metrics["reward"], result.metrics["completions/unscored"]) == approx((2 / 3, 1))


def test_unscored_with_rewards_normalised_one_by_one():
    rewards = [[1, None], [0, 4], [None, None], [1, 2]]
    result = compute_advantages(
        rewards, [0] * 4, names=["a", "b"], scale_rewards="none", multi_objective_aggregation="normalize_then_sum"
    )
    assert result.advantages.tolist() == approx([1 / 3, -2 / 3 + 1, 0, 1 / 3 - 1])
    assert (result.metrics["rewards/b/mean"], result.metrics["rewards/b/std"]) == approx((3, math.sqrt(2)))


def test_groups_need_not_be_consecutive_or_numbered():
    result = Objective.preset("rloo").advantages([1, 10, 2, 20, 6], ["a", "b", "a", "b", "a"])
    assert result.advantages.tolist() == approx([1 - 4, -10, 2 - 3.5, 10, 6 - 1.5])


def test_the_logged_reward_is_the_weighted_one():
    metrics = compute_advantages([[1, 7], [0, 9]], [0, 0], names=["a", "b"], reward_weights=[1, 0]).metrics
    assert (metrics["reward"], metrics["rewards/b/mean"]) == (0.5, 8)


@pytest.mark.parametrize(
    ("rewards", "groups", "options", "message"),
    [
        ([1, math.inf], [0, 0], {}, r"rewards\[1\] is infinite"),
        (["1", "0"], [0, 0], {}, "must be numbers or None"),
        ([[1, 2], [1]], [0, 0], {}, "rows of one length"),
        (torch.ones(2, 1, 1), [0, 0], {}, "must have shape"),
        ([1, 0], [0], {}, "one label for each row"),
        ([1, 0], torch.zeros(2, 1), {}, "one label for each row"),
        ([1, 0], [0, 0], {"reward_weights": [1, 1]}, "2 values for 1 rewards"),
        ([1, 0], [0, 0], {"scale_reward": "none"}, "Did you mean 'scale_rewards'"),
        ([1, 0], [0, 0], {"turn_rewards": [[1], [0]]}, "Pass both"),
    ],
)
def test_bad_input_is_refused(rewards, groups, options, message):
    with pytest.raises(GroupwiseError, match=message):
        compute_advantages(rewards, groups, **options)


def test_each_turn_is_credited_with_what_follows_it():
    # Returns from turn 0: 1 + 3, 0 + 4 and 0 + 1. From turn 1: 1 + 2, 0 (it has ended) and 0 + 0.
    turn_ids = torch.tensor([[0, 0, -1, 1], [0, -1, -1, -1], [0, 1, 1, -1]])
    result = compute_advantages(
        [1, 0, 0], [0] * 3, turn_rewards=[[1, 2], [4, None], [1, 0]], turn_ids=turn_ids, scale_rewards="none"
    )
    assert result.advantages.tolist() == [[1, 1, 0, 2], [1, 0, 0, 0], [-2, -1, -1, 0]]
    assert result.metrics["reward"] == 3


def test_without_turn_rewards_every_turn_has_the_rows_advantage():
    turns = {"turn_rewards": [[None, None]] * 3, "turn_ids": torch.tensor([[0, 1]] * 3)}
    per_token = compute_advantages([1, 0, 3], [0] * 3, **turns).advantages
    assert torch.equal(per_token, compute_advantages([1, 0, 3], [0] * 3).advantages[:, None].expand(3, 2))


def test_kl_in_the_reward_lowers_the_advantage_and_stays_out_of_the_loss():
    objective = Objective.preset("rloo", beta=0.5, use_kl_in_reward=True)
    result = objective.advantages([1, 1, None], [0] * 3, kl=torch.tensor([2.0, 0, 7]))
    assert result.advantages.tolist() == [-1, 1, 0]
    assert result.metrics["reward"] == 1
    logps = torch.zeros(1, 1)
    assert objective(logps=logps, ref_logps=logps - 1, mask=logps + 1, advantages=torch.zeros(1)).loss == 0
    with pytest.raises(GroupwiseError, match="kl=... go together"):
        objective.advantages([1, 1], [0, 0])


def test_a_registered_estimator_works_with_the_other_options(own_registries):
    @register_advantage("below_best")
    def below_best(scored, margin=0.0):
        advantages = torch.zeros_like(scored.rewards)
        for rows in scored.groups():
            advantages[rows] = scored.rewards[rows] - scored.rewards[rows].max() + margin
        return advantages

    objective = Objective.preset("rloo", advantage_estimator="below_best", margin=1, reward_weights=[2])
    assert objective.advantages([1, None, 3, 5], [0, 0, 0, 1]).advantages.tolist() == [-3, 0, 1, 1]
    with pytest.raises(GroupwiseError, match="set advantage_estimator to 'group_relative'"):
        Objective(advantage_estimator="below_best", scale_rewards="batch")
