"""Held-out figures and their intervals, against scipy and against counting."""

from functools import partial
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
from scipy import stats

from groupwise import GroupwiseError, GroupwiseWarning, Objective
from groupwise.checkpoint.manager import best_step
from groupwise.evaluation.intervals import chance_of, mean_interval, share_interval
from groupwise.evaluation.metrics import HeldOut, default_vote, majority, pass_at, with_failures_scored
from groupwise.rewards import exact_match, length_penalty, regex
from groupwise.rewards.answers import final_answer
from groupwise.types import Scores
from tests.chats import chat_trainer, follow_scripts
from tests.tiny import Echo, rows, tiny_trainer


def held_out(succeeded, sources=None):
    succeeded = np.array(succeeded, bool)
    sources = sources or [str(number) for number in range(len(succeeded))]
    return HeldOut.of(sources, succeeded.astype(float), {"": succeeded}, succeeded.tolist())


def test_pass_at_k_is_the_share_of_subsets_with_a_success():
    for successes in range(6):
        subsets = list(combinations([True] * successes + [False] * (5 - successes), 3))
        assert pass_at(3, samples=5, successes=successes) == pytest.approx(fmean(map(any, subsets)))
    assert list(held_out([[1, 0, 0, 0, 0, 0]]).by_prompt) == ["reward", "pass@1", "pass@2", "pass@4", "pass@6", "maj@6"]


@pytest.mark.parametrize(
    ("votes", "expected"), [("rrw", 1), ("rww", 0), ("rwx", 1 / 3), (["r", None, None, "", ""], 1), ([None], 0)]
)
def test_the_majority(votes, expected):
    assert majority(list(votes), [vote == "r" for vote in votes]) == pytest.approx(expected)


def test_what_a_completion_votes_for():
    said = ["<think>3</think> 12 ", "so <answer>12</answer>", r"\boxed{3}, no: \boxed{12}."]

    def votes(reward, texts):
        return {default_vote([reward])(final_answer(text), ["no", "yes"]) for text in texts}

    assert votes("mine", [*said, "Answer: 12", "#### 12"]) == {12}
    assert votes("mine", [r"\boxed{\frac{1}{x^{2}}}"]) == {r"\frac{1}{x^{2}}"}
    assert votes("final_number", [*said, "It is $12.00."]) == {12}
    assert votes("final_number", ["11 or 12", "<think>12"]) == {None}
    assert votes("multiple_choice", ["(b)", "Answer: yes", "The answer is B."]) == {"B"}


def test_a_vote_of_ones_own():
    trainer = tiny_trainer(rewards=lambda completions: [float(place % 4 == 0) for place in range(len(completions))])
    assert trainer.evaluate(rows(3), samples=4, vote=lambda _: "the same")["maj@4"] == 1 / 4
    assert trainer.evaluate(rows(3), samples=4, vote=lambda _: None)["maj@4"] == 0
    for options, message in [({"vote": len}, "no effect on one sample"), ({"vote": list, "samples": 2}, "unhashable")]:
        with pytest.raises(GroupwiseError, match=message):
            trainer.evaluate(rows(3), **options)


@pytest.mark.parametrize("count", [2, 3, 10, 50, 100_000])
def test_the_interval_of_a_mean_is_students(count):
    values = np.random.default_rng(0).normal(size=count)
    assert mean_interval(values) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(), rel=1e-4)


@pytest.mark.parametrize("successes", [0, 1, 13, 20])
def test_the_interval_of_a_share_is_wilsons(successes):
    expected = stats.binomtest(successes, 20).proportion_ci(method="wilson")
    assert share_interval((np.arange(20) < successes) * 1.0, 1) == pytest.approx(expected)


@pytest.mark.parametrize("alike", [0.2, 2, 200])
def test_the_interval_holds_the_truth_however_much_prompts_differ(alike):
    random = np.random.default_rng(0)
    shares = random.binomial(8, random.beta(0.3 * alike, 0.7 * alike, (1500, 40))) / 8
    assert 0.93 < fmean(low <= 0.3 <= high for low, high in (share_interval(each, 8) for each in shares)) < 0.97


def test_on_one_sample_the_paired_test_is_mcnemars():
    assert chance_of(np.array([1.0] * 12 + [-1.0] * 4 + [0] * 50)) == pytest.approx(stats.binomtest(4, 16).pvalue, 0.1)
    assert chance_of(np.zeros(5)) == 1


def test_pairing_finds_a_gain_that_separate_intervals_hide():
    before, after = held_out([[n < 50] for n in range(100)]), held_out([[n < 58] for n in range(100)])
    gain = after.minus(before)["pass@1"]
    assert after.metrics["pass@1/low"] < before.metrics["pass@1"]
    assert gain.mean == pytest.approx(0.08) and gain.low > 0 and gain.p < 0.02


def test_only_the_prompts_that_both_models_answered_are_paired():
    assert held_out([[1], [0], [1]], list("abc")).minus(held_out([[0], [0]], list("bc")))["pass@1"].mean == 0.5


def says(**by_name):
    """Rewards with those names that give those scores."""
    return [
        type(name, (), {"__call__": lambda self, completion, score=score: score})() for name, score in by_name.items()
    ]


def test_success_is_judged_by_the_one_built_in_correctness_reward(monkeypatch):
    data = [{"prompt": f"Is it {number}?", "answer": "7"} for number in range(3)]
    for said, others, expected in [("8", regex(r"\d"), 0), ("7", length_penalty(2, 2), 1)]:
        follow_scripts(monkeypatch, [said])
        figures = chat_trainer(data, [others, partial(exact_match)]).evaluate(data)
        assert (figures["pass@1"], figures["reward"]) == (expected, 1 - expected)


def test_several_rewards_each_get_their_own_figures_unless_the_user_says_what_success_is():
    trainer = tiny_trainer(rewards=says(tidy=1.0, right=0.0))
    figures = trainer.evaluate(rows(3), samples=2)
    assert [figures[f"rewards/{name}/pass@2"] for name in ("tidy", "right")] == [1, 0]
    assert not [name for name in figures if name.startswith(("pass@", "maj@"))]
    assert trainer.evaluate(rows(3), threshold=1)["pass@1"] == 1
    assert trainer.evaluate(rows(3), success_reward="right")["pass@1"] == 0


def test_a_reward_is_judged_where_it_applies():
    def code(completion, answer):
        return None if answer else 1.0

    def prose(completion, answer):
        return 1.0 if answer else None

    data = [{"prompt": "a", "answer": ""}, {"prompt": "b", "answer": "7"}]
    figures = tiny_trainer(data=data, rewards=[code, prose]).evaluate(data, samples=2)
    assert [figures[f"rewards/{name}/pass@1"] for name in ("code", "prose")] == [1, 1]
    assert (
        tiny_trainer(rewards=says(right=1.0), objective=Objective(reward_weights=[0.5])).evaluate(rows(2))["pass@1"]
        == 1
    )


class Fragile(Echo):
    def reset(self, number):
        self.number = number

    def step(self, action):
        return None, 1 / (self.number == 0), True


@pytest.mark.parametrize(
    "options",
    [
        {"max_prompt_length": 12, "rewards": says(right=1.0)},
        {"on_reward_error": "unscored", "rewards": lambda completion, number: 1 / (number == 0)},
        {"on_reward_error": "unscored", "rewards": (), "environment": Fragile},
    ],
    ids=["too long", "a reward raises", "an episode fails"],
)
def test_what_fails_counts_as_a_failure(options):
    data = [{"prompt": "a" + "c" * 20 * number, "number": number} for number in range(10)]
    with pytest.warns(GroupwiseWarning):
        figures = tiny_trainer(data=data[:1], **options).evaluate(data, samples=2)
    assert [figures[name] for name in ("reward", "pass@1", "pass@2", "failed")] == pytest.approx([0.1, 0.1, 0.1, 0.9])
    assert figures["prompts"] == 10


def test_a_failure_is_never_better_than_an_answer():
    scores = Scores({"gain": [-3.0, None, 2.0], "cost": [1.0, None, None]}, weights=[1, -1])
    filled, failed = with_failures_scored(scores, 1)
    assert (filled.rows(), failed) == ([(-3, 1), (-3, 1), (2, None), (-3, 1)], [False, True, False, True])
    history = [{"step": 1, "eval/reward": -0.5, "eval/failed": 0}, {"step": 2, "eval/reward": -0.1, "eval/failed": 0.9}]
    assert best_step(history, [1, 2], "eval/reward", True) == 1
    history.append({"step": 3, "eval/reward": 0.7, "eval/failed": 0.2})
    assert best_step(history, [1, 2, 3], "eval/reward", True) == 3


def test_copies_of_a_row_are_one_prompt():
    trainer = tiny_trainer(rewards=lambda completion, number, **_: number % 2)
    copies = [row | {"id": copy} for copy in range(25) for row in rows(4)]
    once, repeated = trainer.evaluate(rows(4)), trainer.evaluate(copies)
    names = ["prompts", "reward", "reward/low", "pass@1", "pass@1/low", "pass@1/high"]
    assert [repeated[name] for name in names] == [once[name] for name in names] and repeated["rows"] == 100
    assert tiny_trainer(environment=Echo).evaluate([{}] * 3)["prompts"] == 3  # each has a seed of its own
