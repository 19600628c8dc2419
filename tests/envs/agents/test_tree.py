"""An agent's episode as a tree: which calls go on from an exchange, and that every sampled token is trained exactly."""

import json
import math
from itertools import pairwise

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from groupwise import GroupwiseError, GroupwiseWarning, Objective
from groupwise.envs.tools import Toolbox
from groupwise.model.policy import PlainPolicy
from groupwise.objective.presets import PRESETS
from tests.chats import chat_tokenizer
from tests.envs.agents.policies import (
    CALL,
    TOOLS,
    agent_trainer,
    answer_by,
    branching,
    chatting,
    client_for,
    length,
    one_episode,
    user,
)
from tests.envs.test_call_formats import tokenizer_of
from tests.envs.test_tools import add
from tests.tiny import Echo, alone, assert_same_gradients, rows, take_gradients, tiny_model, tiny_trainer, weights

LONG = {"max_new_tokens": 80, "learning_rate": 1e-3}


def calls_of(group, rollout):
    """Each turn's context and tokens, as the policy saw them."""
    tokens, offset = group.prompt.token_ids + rollout.token_ids, len(group.prompt.token_ids)
    starts = [0, *(offset + branch.start for branch in rollout.branches[1:])]
    for start, stop in rollout.written:
        begin = max(each for each in starts if each <= offset + start)
        yield tokens[begin : offset + start], tokens[offset + start : offset + stop]


def branch_texts(group, tokenizer=None):
    (rollout,), offset = group.rollouts, len(group.prompt.token_ids)
    tokens = group.prompt.token_ids + rollout.token_ids
    bounds = [0, *(offset + branch.start for branch in rollout.branches[1:]), len(tokens)]
    return [(tokenizer or chat_tokenizer()).decode(tokens[start:stop]) for start, stop in pairwise(bounds)]


def padded_logps(model, groups):
    """The plain twin: one forward pass of the model's own for each call, and a padded row for each episode."""
    episodes = [[alone(model, *call) for call in calls_of(g, rollout)] for g in groups for rollout in g.rollouts]
    logps, entropies = ([torch.cat([call[n] for call in calls]) for calls in episodes] for n in (0, 1))
    mask = pad_sequence([torch.ones(len(each), dtype=torch.bool) for each in logps], batch_first=True)
    return pad_sequence(logps, batch_first=True), pad_sequence(entropies, batch_first=True), mask


@pytest.fixture(scope="module")
def sampled():
    trainer = tiny_trainer(agent=branching, group_size=3, **LONG)
    groups = trainer.sample()
    assert all(len(rollout.turns) == 7 and len(rollout.branches) == 5 for g in groups for rollout in g.rollouts)
    return groups, trainer.score(groups)


def assert_equals_the_twin(trainer, groups, scores):
    model, objective = trainer.model, trainer.objective
    batch, old = trainer.prepare(groups, scores), padded_logps(model, groups)[0].detach()
    trainer.forward_backward(batch)
    trainer.optim_step()  # so that ratios differ from 1, and some are clipped
    trainer.forward_backward(batch)
    got, (logps, entropies, mask) = take_gradients(model), padded_logps(model, groups)
    more = {"ref_logps": old} if objective.beta else {}
    more |= {"entropies": entropies} if objective.top_entropy_quantile < 1 else {}
    advantages = objective.advantages(scores.totals, [0, 0, 0, 1, 1, 1]).advantages.float()
    objective(logps=logps, old_logps=old, advantages=advantages, mask=mask, **more).loss.backward()
    assert_same_gradients(got, take_gradients(model))


@pytest.mark.parametrize("preset", sorted(set(PRESETS) - {"distill"}))
def test_the_gradient_of_branching_episodes_is_that_of_padded_rows(sampled, preset):
    objective = Objective.preset(preset, mask_truncated_completions=False)
    step = {"learning_rate": 1e-3 if objective.importance_sampling_level == "token" else 5e-7}  # or all are clipped
    assert_equals_the_twin(tiny_trainer(agent=branching, objective=objective, **LONG | step), *sampled)


@pytest.mark.parametrize("options", [{"token_budget": 40}, {"gradient_checkpointing": True}, {"plain": True}])
def test_so_it_is_however_the_rows_are_computed(sampled, monkeypatch, options):
    if options.get("plain"):
        monkeypatch.setattr("groupwise.trainer.models.choose_policy", lambda model, *_, **__: PlainPolicy(model))
    objective = Objective.preset("gspo", beta=0.3, epsilon=0.2, epsilon_high=0.2)
    given = {name: value for name, value in options.items() if name != "plain"}
    assert_equals_the_twin(tiny_trainer(agent=branching, objective=objective, **LONG, **given), *sampled)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "mixtral"])
def test_each_token_is_scored_in_the_context_that_it_was_drawn_in(kind):
    options = {"replay_routing": True} if kind == "mixtral" else {}
    trainer = tiny_trainer(tiny_model(kind), agent=branching, group_size=2, steps=1, **LONG, **options)
    group = trainer.sample(rows(1))[0]
    for rollout, scored in zip(group.rollouts, trainer.logprobs([group]), strict=True):
        drawn = torch.tensor(rollout.logps)
        want = torch.cat([alone(trainer.model, *call)[0] for call in calls_of(group, rollout)])
        torch.testing.assert_close(drawn[~drawn.isnan()], want, atol=1e-4, rtol=0)
        torch.testing.assert_close(scored[~drawn.isnan()], want, atol=1e-4, rtol=0)
        assert scored.isnan().nonzero()[:, 0].tolist() == [branch.start for branch in rollout.branches[1:]]
    (step,) = trainer.train()
    assert step["sampling/sampling_logp_difference/max"] < 1e-4 and step.get("sampling/routing_mismatch", 0) == 0
    assert (step["episodes/mean_turns"], step["episodes/branching_calls"]) == (7, 4 * 4)
    assert step["episodes/branching_ratio"] == pytest.approx(4 / 6)


def test_a_teacher_and_an_entropy_filter_follow_the_branches(sampled):
    assert_equals_the_twin(
        tiny_trainer(agent=branching, objective=Objective.preset("grpo", top_entropy_quantile=0.5), **LONG), *sampled
    )
    teacher, groups = tiny_model(seed=1), sampled[0]
    trainer = tiny_trainer(agent=branching, objective="distill", teacher=teacher, **LONG)
    want, _, mask = padded_logps(teacher, groups)
    drawn = torch.tensor([logp for group in groups for rollout in group.rollouts for logp in rollout.logps])
    got = torch.cat(trainer.logprobs(groups, "teacher"))[~drawn.isnan()]
    torch.testing.assert_close(got, want[mask], atol=1e-4, rtol=0)


def assert_same_run(own, through_an_agent):
    batches = []
    for trainer in (own, through_an_agent):
        groups = trainer.sample()
        batches.append(batch := trainer.prepare(groups, trainer.score(groups)))
        trainer.forward_backward(batch)
        assert trainer.optim_step()["grad_norm"] > 0
    assert batches[0].rows == batches[1].rows and torch.equal(batches[0].mask, batches[1].mask)
    torch.testing.assert_close(batches[0].advantages, batches[1].advantages)
    torch.testing.assert_close(weights(own.model), weights(through_an_agent.model), atol=1e-4, rtol=0)
    return batches[0]


@pytest.mark.parametrize("template", [None, "qwen3"])
def test_an_agent_that_reimplements_tools_gives_the_same_tokens_masks_and_update(monkeypatch, template):
    turns = [[CALL, "It is 5."], [CALL + CALL, CALL, "5"], ["No."], [CALL, "5 " * 99]]
    answer_by(monkeypatch, lambda context, n: turns[n % 4][context.count("<|im_start|>assistant") - 1])

    def play(base_url, api_key, prompt):
        ask, messages = chatting(base_url, api_key), [user(prompt)]
        while calls := (said := ask(*messages, tools=Toolbox([add]).schemas)).get("tool_calls"):
            results = [(each["id"], add(**json.loads(each["function"]["arguments"]))) for each in calls]
            messages += [said, *({"role": "tool", "tool_call_id": key, "content": str(sum)} for key, sum in results)]
        return said["content"]

    options = {"data": [{"prompt": "Add."}], "template": template, "objective": "dapo"}
    options["config"] = {"group_size": 4, "max_turn_tokens": 80, "max_new_tokens": 250}
    batch = assert_same_run(agent_trainer(None, tools=[add], **options), agent_trainer(play, **options))
    assert sorted(batch.mask.any(1).tolist()) == [False, True, True, True]


def test_an_agent_draws_the_tokens_that_an_environments_episode_does():
    def play(base_url, api_key, prompt, seed):
        ask, echo, total = chatting(base_url, api_key), Echo(), 0
        messages = [user(f"{prompt}\n\n{echo.reset(seed)}")]
        while True:
            observation, reward, done = echo.step((said := ask(*messages))["content"])
            messages, total = [*messages, said, user(observation)], total + reward
            if done:
                return {"completion": said["content"], "reward": total}

    options = {"max_new_tokens": 120, "max_turn_tokens": 4}
    assert_same_run(tiny_trainer(environment=Echo, **options), tiny_trainer(agent=play, **options))


THOUGHT = f"<think>Hm.</think>\n\nAdding. {CALL.replace('2', '2.0')}"


def with_arguments(text):
    return lambda said: said["tool_calls"][0]["function"].update(arguments=text)


@pytest.mark.parametrize(
    ("edit", "branches"),
    [
        (lambda said: None, 1),
        (lambda said: said.pop("reasoning_content"), 1),
        (lambda said: said.update(content="<think>Hm.</think> Adding.\n"), 1),
        (lambda said: said.update(content=[{"type": "text", "text": " Adding."}], refusal=None), 1),
        (lambda said: said.update(content=None), 1),
        (with_arguments('{\n"b":3,"a":2}'), 1),
        (with_arguments('{"a": 2, "b": 4}'), 2),
        (lambda said: said.update(content="Subtracting."), 2),
    ],
)
def test_messages_are_compared_by_their_meaning(monkeypatch, edit, branches):
    answer_by(monkeypatch, lambda context, _: "Done." if "the sum" in context else THOUGHT)

    def play(base_url, api_key):
        said = (ask := chatting(base_url, api_key))(user("Add. "), tools=TOOLS)
        assert (said["content"], said["reasoning_content"]) == ("Adding.", "Hm.")
        edit(said)
        result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "the sum"}
        return ask(user("Add."), said, result, tools=TOOLS)["content"]

    texts = branch_texts(one_episode(play, template="qwen3"))
    assert len(texts) == branches and THOUGHT in texts[0] and texts[-1].endswith("Done.<|im_end|>")


def test_a_retry_from_an_earlier_turn_keeps_its_sampled_ids_and_other_tools_start_afresh(monkeypatch):
    answer_by(monkeypatch, lambda context, _: f"<think>{len(context)}</think>Yes.")

    def play(base_url, api_key):
        start = [user("A?"), (ask := chatting(base_url, api_key))(user("A?"))]
        ask(*start, user("B?")), ask(*start, user("C?")), ask(*start, user("D?"), tools=TOOLS)

    group = one_episode(play, template="qwen3")
    first, retried, with_tools = branch_texts(group)
    assert retried.partition("C?")[0] == first.partition("B?")[0] and "</think>Yes" in first.partition("B?")[0]
    assert "</think>" not in with_tools.partition("D?")[0] and len(group.rollouts[0].turns) == 4


def test_plain_text_and_token_ids_go_on_from_the_exchange_that_they_begin_with(monkeypatch):
    answer_by(monkeypatch, lambda *_: " look\nSeen: nothing")

    def play(base_url, api_key):
        create = client_for(base_url, api_key).completions.create
        said = create(model="any", prompt="Act:", stop="Seen:").choices[0]
        assert (said.text, said.finish_reason) == (" look\n", "stop")
        (chunk,) = create(model="any", prompt=f"Act:{said.text}Seen: a door\nAct:", max_tokens=1, stream=True)
        assert (chunk.choices[0].text, chunk.choices[0].finish_reason) == (" look", "length")
        create(model="any", prompt=[chat_tokenizer().encode("Act: look\nSeen: a door\nAct: look up")], max_tokens=1)
        create(model="any", prompt="Rest:", max_tokens=1)

    assert branch_texts(one_episode(play)) == ["Act: look\nSeen: a door\nAct: look up look", "Rest: look"]


@pytest.mark.parametrize(
    ("template", "written", "ending"),
    [
        ("gptoss", ' to=functions.add<|channel|>commentary json<|message|>{"a": 2, "b": 3}', "<|call|>"),
        ("gemma4", "<|tool_call>call:add{a:2,b:3}<tool_call|>", "<|tool_response>"),
    ],
)
def test_a_model_that_stops_for_a_result_gets_it_by_its_tools_name(monkeypatch, template, written, ending):
    tokenizer = tokenizer_of(template)
    answer_by(monkeypatch, lambda *_: written, tokenizer, ending)

    def play(base_url, api_key):
        said = (ask := chatting(base_url, api_key))(user("Add."), tools=TOOLS)
        result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "the sum"}
        ask(user("Add."), said, result, tools=TOOLS)
        ask(user("Again."), said | {"content": "Adding."}, result, tools=TOOLS)

    texts = branch_texts(one_episode(play, tokenizer=tokenizer), tokenizer)
    assert len(texts) == 2 and texts[0].rpartition(written)[0].endswith(texts[1].rpartition(written)[0][-40:])
    assert "add" in texts[0].partition(ending)[2].partition("the sum")[0]


def test_a_groups_prompt_is_what_its_first_calls_share():
    numbers = iter(range(9))

    def play(base_url, api_key):
        return chatting(base_url, api_key)({"role": "system", "content": "be"}, user(f"n {next(numbers)}"))["content"]

    trainer = tiny_trainer(agent=play, steps=1, prompts_per_batch=1)
    (group,) = trainer.sample(rows(1))
    assert trainer.tokenizer.decode(group.prompt.token_ids).endswith("n ") and len(group.prompt.messages) == 1
    assert sorted(each.messages[0]["content"] for each in group.rollouts) == ["n 0", "n 1", "n 2", "n 3"]
    assert all(math.isnan(each.logps[0]) for each in group.rollouts)
    assert trainer.train()[0]["sampling/sampling_logp_difference/max"] < 1e-4


def test_the_diagnosis_says_when_most_calls_start_a_branch():
    with pytest.warns(GroupwiseWarning, match="67% of the agent's later calls in step 1 started a branch"):
        tiny_trainer(agent=branching, steps=1, **LONG).train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [add]}, "runs its own tools"),
        ({"config": {"system_prompt": "Be."}}, "writes its own messages"),
        ({"config": {"masking_strategy": "sft"}}, "Remove masking_strategy"),
        ({"config": {"constraint": {"regex": "a"}}}, "send a response_format"),
        ({"agent": lambda question: ""}, "parameters base_url and api_key"),
        ({"agent": lambda base_url, api_key, query: ""}, "needs 'query', and .* has no such column"),
        ({"agent": "play"}, "must be a function"),
        ({"agent": {"command": "python agent.py"}}, "a list of words"),
        ({"agent": {"command": ["no-such-program"]}}, "not on the PATH"),
    ],
)
def test_what_cannot_work_with_an_agent_is_refused(options, message):
    with pytest.raises(GroupwiseError, match=message):
        agent_trainer(**{"agent": lambda base_url, api_key: "", "rewards": length} | options)
