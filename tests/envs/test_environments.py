"""Environments, played by a tiny model that really samples."""

from itertools import count

import pytest
import torch

from groupwise import GroupwiseError, GroupwiseWarning
from tests.tiny import EOS, Echo, alone, answers, tiny_model, tiny_trainer, weights

EPISODES = {"max_new_tokens": 120, "max_turn_tokens": 6, "use_chat_template": True}


def trainer_of(environment=Echo, data=None, rewards=(), **options):
    return tiny_trainer(data=data or [{}], rewards=rewards, environment=environment, **EPISODES | options)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "mamba"])
def test_sampled_log_probs_are_the_models_own_in_every_turn(kind):
    trainer = trainer_of(model=tiny_model(kind))
    groups, _ = answers(trainer, [{}, {"prompt": "hi"}, {}], 6)
    assert max(len(rollout.turns) for group in groups for rollout in group.rollouts) == 3
    for group in groups:
        for rollout in group.rollouts:
            got, want = torch.tensor(rollout.logps), alone(trainer.model, group.prompt.token_ids, rollout.token_ids)[0]
            torch.testing.assert_close(got[~got.isnan()], want[~got.isnan()], atol=1e-4, rtol=0)


def test_a_turn_that_was_cut_is_closed_once():
    trainer = trainer_of()
    rollouts = answers(trainer, [{}], 30)[0][0].rollouts
    ends = {
        (rollout.token_ids[first.span[1] - 1] == EOS, trainer.tokenizer.decode(rollout.token_ids[first.span[1] :])[:4])
        for rollout in rollouts
        for first in rollout.turns[:-1]
    }
    assert ends == {(True, "user"), (False, "</s>")}


def test_a_group_shares_a_seed_that_differs_between_groups_and_steps():
    seeds, closed = [], []

    class Recording(Echo):
        def reset(self, seed, level):
            seeds.append(seed)
            return f"level {level}"

        def close(self):
            closed.append(self)

    trainer_of(Recording, [{"Level": 3}], check_rewards=False).train()
    assert (len(seeds), len(set(seeds)), len(set(closed))) == (16, 4, 16)


def test_a_run_repeats_bit_for_bit():
    first, second = trainer_of(), trainer_of()
    assert first.train()[0]["grad_norm"] > 0
    second.train()
    assert torch.equal(weights(first.model), weights(second.model))


def test_an_environment_that_ignores_its_seed_still_trains_each_token_in_its_context():
    class Unseeded(Echo):
        numbers = count()

        async def reset(self):
            return f"case {next(self.numbers)}"

    (step,) = trainer_of(Unseeded, steps=1).train()
    assert step["grad_norm"] > 0
    assert step["sampling/sampling_logp_difference/max"] < 1e-4


def test_a_step_that_raises_stops_the_run_unless_its_episode_may_go_unscored():
    class Fragile(Echo):
        def step(self, action):
            if "e" in action:
                raise OSError("gone")
            return super().step(action)

    options = {"rewards": lambda completion: 1, "steps": 1, "group_size": 16}
    with pytest.raises(GroupwiseError, match=r"step raised OSError: gone \(test_environments.py.*on_reward_error"):
        trainer_of(Fragile, **options).train()
    with pytest.warns(GroupwiseWarning, match=r"raised OSError: gone \(test_environments.py"):
        (step,) = trainer_of(Fragile, on_reward_error="unscored", **options).train()
    assert 0 < step["episodes/failed"] == step["completions/unscored"] < 32
    with pytest.warns(GroupwiseWarning, match="get on_reward_error for that move"):
        (scored,) = trainer_of(Fragile, on_reward_error=-3200, **options).train()
    assert scored["completions/unscored"] == 0
    assert scored["reward"] == pytest.approx(-100 * step["episodes/failed"], abs=10)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"step": None}, "needs reset and step"),
        ({"reset": lambda self, level: ""}, "reset needs 'level'"),
        ({"reset": lambda self: None}, "nothing to answer"),
        ({"reset": lambda self: ("text", {})}, "must return text or None"),
        ({"reset": lambda self: 1 / 0}, "Starting the environment .* ZeroDivisionError"),
        ({"step": lambda self, action: ("a", 1, False, False, {})}, r"must return \(observation, reward, done\)"),
        ({"step": lambda self, action: ("a", False, 1.0)}, "and a bool"),
    ],
)
def test_a_broken_protocol_is_named(methods, message):
    with pytest.raises(GroupwiseError, match=message):
        trainer_of(type("Broken", (Echo,), methods)).train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"environment": Echo()}, "Pass the class"),
        ({"max_turns": 2}, "max_turns has no effect without tools, an environment or an agent"),
        ({"per_turn_advantages": True}, "has no effect without an environment"),
    ],
)
def test_options_that_cannot_take_effect(options, message):
    with pytest.raises(GroupwiseError, match=message):
        tiny_trainer(**options)
