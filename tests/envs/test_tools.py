"""Episodes with tools, through the trainer. The script picks the tokens; all else is real."""

import asyncio
import json
import math
from copy import deepcopy
from functools import partial
from threading import Event

import pytest
import torch

from groupwise import EndEpisode, GroupwiseError, GroupwiseWarning
from groupwise.envs.tools import Toolbox
from groupwise.rewards import final_number
from tests.chats import chat_tokenizer, chat_trainer, follow_scripts
from tests.tiny import alone, answers

ROWS = [{"prompt": "Add them."}]


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
    """
    return a + b


def call(name="add", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def length(completion):
    return len(completion)


def play(monkeypatch, *scripts, tools=(add,), **options):
    follow_scripts(monkeypatch, *scripts)
    options["config"] = {"max_new_tokens": 250} | options.get("config", {})
    trainer = chat_trainer(ROWS, length, tools=list(tools), **options)
    (group,), scores = answers(trainer, ROWS, len(scripts))
    return group, scores, trainer


def results(rollout):
    return [message["content"] for message in rollout.messages if message["role"] != "assistant"]


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (None, call(a=2, b=3)),
        ("json calls", '<call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</call>'),
        ("bare calls", '{"name": "add", "parameters": {"a": 2, "b": 3}}'),
        (
            "function tags",
            "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=b>\n3\n</parameter>\n"
            "</function>\n</tool_call>",
        ),
        (
            "key tags",
            "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>2</arg_value>\n<arg_key>b</arg_key>\n"
            "<arg_value>3</arg_value>\n</tool_call>",
        ),
    ],
)
def test_an_episode_reads_as_the_models_own_template_writes_it(monkeypatch, template, written):
    group, _, trainer = play(monkeypatch, [written, '{"sum": 5}'], template=template)
    (rollout,) = group.rollouts
    assert (results(rollout), rollout.text, rollout.finish_reason) == (["5"], '{"sum": 5}', "stop")
    rendered = trainer._run.task.encode.chat.render("", [*group.prompt.messages, *rollout.messages])
    assert trainer.tokenizer.decode(group.prompt.token_ids + rollout.token_ids) + "\n" == rendered
    assert "Add two numbers." in rendered


def test_a_format_that_cannot_be_read_needs_a_response_template(monkeypatch):
    with pytest.raises(GroupwiseError, match=r"\[probe_tool\(probe_key=probe_value\)\].*response_template"):
        chat_trainer(ROWS, length, tools=[add], template="python calls")

    def shout(text: str):
        return text.upper()

    tokenizer = deepcopy(chat_tokenizer("python calls"))
    function = {"name": "shout", "arguments": {"text": "{content}"}}
    calls = {"open": "[shout(text=", "close": ")]", "repeats": True, "transform": {"function": function}}
    fields = {"tool_calls": calls, "content": {"close": "<|im_end|>"}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    group = play(monkeypatch, ["[shout(text=hi)]", "Done"], tools=[shout], tokenizer=tokenizer)[0]
    assert results(group.rollouts[0]) == ["HI"]


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3_5_text", "mamba"])
@pytest.mark.parametrize("template", [None, "drops reasoning", "prefills think"])
def test_each_token_keeps_its_id_and_the_context_it_was_sampled_in(monkeypatch, template, kind):
    tokenizer = chat_tokenizer()
    letters = tokenizer.convert_tokens_to_ids(list("the"))
    assert len(tokenizer.encode("the")) == 1
    first = letters + tokenizer.encode("</think>" + call(a=1, b=2) + "<|im_end|>")
    second, both = "</think>" + call(a=3, b=400), "</think>" + call(a=1, b=2) + call(a=5, b=5)
    scripts = [first, second, "Ok"], [first, "Three"], [both, "Ten"], ["No"]
    group, _, trainer = play(monkeypatch, *scripts, template=template, kind=kind)

    assert [results(each) for each in group.rollouts] == [["3", "403"], ["3"], ["3", "10"], []]
    assert list(group.rollouts[0].token_ids[: len(first)]) == first
    for rollout in group.rollouts:
        written = [place for start, stop in rollout.written for place in range(start, stop)]
        assert [place for place, logp in enumerate(rollout.logps) if not math.isnan(logp)] == written
        want = alone(trainer.model, group.prompt.token_ids, rollout.token_ids)[0]
        torch.testing.assert_close(torch.tensor(rollout.logps)[written], want[written], atol=1e-4, rtol=0)


def test_no_token_is_computed_twice_across_turns(monkeypatch):
    trainer, seen = chat_trainer(ROWS, length, tools=[add]), []
    trainer.model.model.layers[0].mlp.register_forward_hook(lambda _m, _i, output: seen.append(output.shape[1]))
    follow_scripts(monkeypatch, [call(a=1, b=2), call(a=3, b=4), "Ok"])
    (group,), _ = answers(trainer, ROWS, 4)
    assert sum(seen) == len(group.prompt.token_ids) + len(group.rollouts[0].token_ids) - 1


def test_failures_inform_or_end_the_episode_and_not_the_run(monkeypatch):
    def fail(text: str):
        raise KeyError(text)

    def flood():
        return "word " * 500

    def submit(answer: int):
        raise EndEpisode({"got": answer})

    before = deepcopy(ROWS)
    group, scores, _ = play(
        monkeypatch,
        [call("fail", text="x"), "A"],
        [call("missing"), "A"],
        [call(a=1), "A"],
        ["<tool_call>{add: 1", "A"],
        [call("flood")],
        [call("submit", answer=7) + call("fail", text="not reached")],
        [call(a=1, b=1)] * 2,
        ["<think>" + call(a=1, b=1) + "</think>No need"],
        tools=[add, fail, flood, submit],
        config={"max_turns": 2, "max_new_tokens": 150},
    )
    assert [(each.finish_reason, results(each)) for each in group.rollouts] == [
        ("stop", ["""{"error": "KeyError: 'x'"}"""]),
        ("stop", ["""{"error": "There is no tool 'missing'. There are: add, fail, flood, submit."}"""]),
        ("stop", ["""{"error": "TypeError: missing a required argument: 'b'"}"""]),
        ("stop", ['{"error": "The tool call is malformed. Write it again, in the format given."}']),
        ("length", []),
        ("stop", ['{"got": 7}']),
        ("turns", ["2", "2"]),
        ("stop", []),
    ]
    assert all(len(each.token_ids) == len(each.logps) <= 150 for each in group.rollouts)
    assert None not in scores.by_reward["length"]
    assert before == ROWS


def test_a_slow_tool_holds_up_only_its_own_episode(monkeypatch):
    released = Event()

    def wait():
        return released.wait(20)

    async def release():
        await asyncio.sleep(0)
        released.set()

    scripts = [call("wait"), "A"], [call(a=1, b=2), call(a=3, b=4), call("release"), "B"]
    group = play(monkeypatch, *scripts, tools=[add, wait, release])[0]
    assert [results(each) for each in group.rollouts] == [["true"], ["3", "7", "null"]]


@pytest.mark.parametrize("name", ["hang", "hang_async"])
def test_an_episode_past_its_time_is_unscored_and_counted(monkeypatch, name):
    never = Event()

    def hang():
        never.wait()

    async def hang_async():
        await asyncio.Event().wait()

    follow_scripts(monkeypatch, [call(name)], ["A"], ["Longer"])
    config = {"episode_timeout": 0.3, "group_size": 3}
    with pytest.warns(GroupwiseWarning, match="ran past episode_timeout=0.3"):
        (step,) = chat_trainer(ROWS, length, tools=[hang, hang_async], config=config).train()
    never.set()
    assert (step["episodes/failed"], step["completions/unscored"], step["reward"]) == (1, 1, 3.5)


def test_rewards_see_the_whole_episode_and_metrics_count_what_the_policy_wrote(monkeypatch):
    seen = []

    def each(completion, completion_messages):
        seen.append((completion, [message["role"] for message in completion_messages]))
        return 0

    follow_scripts(monkeypatch, [call(a=1, b=2), "Three"], [call("missing"), "No"])
    rewards = [each, lambda completions: [len(messages) for messages in completions]]
    (step,) = chat_trainer(ROWS, rewards, tools=[add]).train()
    assert seen[-2] == ("Three", ["assistant", "tool", "assistant"])
    written = sum(len(chat_tokenizer().encode(turn)) + 1 for turn in (call(a=1, b=2), "Three", call("missing"), "No"))
    names = (
        "reward",
        "completions/mean_length",
        "episodes/mean_turns",
        "tools/call_frequency",
        "tools/failure_frequency",
    )
    assert [step[name] for name in names] == [3, written / 2, 2, 1, 0.5]


def test_the_arguments_of_a_call_do_not_pass_for_an_answer(monkeypatch):
    follow_scripts(monkeypatch, ["Hm. " + call(a=1, b=2)], ["It is 2"])
    rows = [{"prompt": "Add them.", "answer": "2"}]
    trainer = chat_trainer(rows, final_number, tools=[add], config={"max_turns": 1})
    assert answers(trainer, rows, 2)[1].by_reward == {"final_number": [0, 1]}


def test_schemas_come_from_type_hints_and_hide_what_is_bound():
    (schema,) = Toolbox([partial(add, b=1)]).schemas
    assert schema["function"]["parameters"] == {
        "type": "object",
        "properties": {"a": {"type": "integer", "description": "The first."}},
        "required": ["a"],
    }
    with pytest.raises(GroupwiseError, match="needs named parameters with type hints"):
        Toolbox([lambda text: text])
    with pytest.raises(GroupwiseError, match="Two tools are named 'add'"):
        Toolbox([add, partial(add, b=1)])


def test_a_tool_cannot_rewrite_its_recorded_call(monkeypatch):
    def total(numbers: list[int]) -> int:
        return numbers.pop() + numbers.pop()

    group, *_ = play(monkeypatch, [call("total", numbers=[2, 3]), "5"], tools=[total])
    assert group.rollouts[0].messages[0]["tool_calls"][0]["function"]["arguments"] == {"numbers": [2, 3]}
    assert results(group.rollouts[0]) == ["5"]
