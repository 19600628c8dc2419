"""The endpoint, through the real openai client and plain HTTP."""

import asyncio
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from time import sleep
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import openai
import pydantic
import pytest

from groupwise import GroupwiseWarning
from groupwise.engine.builtin import BuiltinEngine
from groupwise.envs.agents.endpoint import LARGEST_BODY
from tests.chats import chat_tokenizer
from tests.envs.agents.policies import (
    CALL,
    ROWS,
    TOOLS,
    _certificates,
    agent_trainer,
    answer_by,
    chatting,
    client_for,
    one_episode,
    user,
)
from tests.processes import free_port
from tests.tiny import rows, tiny_trainer

CHAT = {"model": "any", "messages": [user("Hi.")], "max_tokens": 3}


def posted(url, key, body, **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    try:
        with urlopen(Request(url, data, {"Authorization": f"Bearer {key}"} | headers)) as reply:
            return reply.status, json.load(reply)
    except HTTPError as error:
        return error.code, json.load(error)


PICTURE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]
BAD_CHATS = [
    (b"{not json", "invalid_json"),
    (b"[" * 100_000, "invalid_json"),
    (b"\xff\xfe\xfa", "invalid_json"),
    ([], None),
    ({"model": "any"}, "missing_required_parameter"),
    (CHAT | {"messages": []}, "invalid_value"),
    (CHAT | {"messages": ["Hi."]}, None),
    (CHAT | {"messages": [user(7)]}, "invalid_type"),
    (CHAT | {"messages": [user(PICTURE)]}, "unsupported_parameter"),
    (CHAT | {"messages": [user("a"), {"role": "assistant", "tool_calls": [7]}, user("b")]}, None),
    (CHAT | {"messages": [user("word " * 5000)]}, "context_length_exceeded"),
    (CHAT | {"messages": [user("word " * 2_000_000)]}, "context_length_exceeded"),
    (CHAT | {"logit_bias": {"5": 9}}, "unsupported_parameter"),
    (CHAT | {"logprobs": True}, "unsupported_parameter"),
    (CHAT | {"frequency_penalty": 0.5}, "unsupported_parameter"),
    (CHAT | {"guided_regex": "a"}, "unsupported_parameter"),
    (CHAT | {"chat_template_kwargs": {"enable_thinking": False}}, "unsupported_parameter"),
    (CHAT | {"max_tokens": 0}, "invalid_value"),
    (CHAT | {"max_tokens": True}, "invalid_type"),
    (CHAT | {"n": 10**9}, "invalid_value"),
    (CHAT | {"stop": [1]}, "invalid_value"),
    (CHAT | {"tools": [{"type": "web_search"}]}, "unsupported_parameter"),
    (CHAT | {"tools": [{"type": "function"}]}, None),
    (CHAT | {"tool_choice": "required"}, "invalid_value"),
    (CHAT | {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "sub"}}}, "invalid_value"),
    (CHAT | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}}, None),
]


@pytest.mark.filterwarnings("ignore:The maximum context length")
def test_bad_requests_get_an_error_in_openais_shape_and_the_episode_goes_on():
    replies = []

    def play(base_url, api_key):
        chats = f"{base_url}/chat/completions"
        replies.extend(posted(chats, api_key, body) for body, _ in BAD_CHATS)
        replies.extend(posted(chats, key, CHAT) for key in ("", "sk-other", api_key[:-1]))
        replies.append(posted(chats, api_key, b"{}", **{"Content-Length": str(LARGEST_BODY + 1)}))
        replies.append(posted(f"{base_url}/embeddings", api_key, {}))
        replies.extend(posted(f"{base_url}/completions", api_key, {"prompt": p}) for p in ([10**6], [-1], ["a", "b"]))
        replies.append(posted(f"{base_url}/responses", api_key, {"input": "a", "previous_response_id": "resp_1"}))
        harmless = {"user": "me", "metadata": {}, "frequency_penalty": 0, "logprobs": None, "logit_bias": {}}
        assert posted(chats, api_key, CHAT | harmless)[0] == 200
        assert [each.id for each in client_for(base_url, api_key).models.list()] == ["groupwise"]

    assert len(one_episode(play).rollouts[0].turns) == 1
    assert [(status, reply["error"]["code"]) for status, reply in replies] == [
        *((400, code) for _, code in BAD_CHATS),
        *[(401, "invalid_api_key")] * 3,
        (413, "request_too_large"),
        (404, "unknown_url"),
        *[(400, "invalid_value")] * 3,
        (400, "previous_response_not_found"),
    ]


def test_it_listens_on_loopback_while_the_trainer_runs_and_a_key_dies_with_its_episode():
    given, refused = [], []

    def play(base_url, api_key):
        given.append((base_url, api_key))
        return chatting(base_url, api_key)(user("Hi."), max_tokens=2)["content"]

    def call_late(_metrics):
        refused.extend(posted(f"{url}/chat/completions", key, CHAT)[0] for url, key in given[-8:])

    tiny_trainer(agent=play, callbacks=[call_late]).train()
    (address,) = {urlsplit(url) for url, _ in given}
    assert refused == [401] * 16 and len(set(given)) == 16 and address.hostname == "127.0.0.1"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((address.hostname, address.port))


def test_a_proxy_in_the_environment_gets_no_call(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    trainer = tiny_trainer(agent=lambda base_url, api_key: chatting(base_url, api_key)(user("Hi.")) and "")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    assert not any(rollout.failed for rollout in trainer.sample(rows(1))[0].rollouts) and "no_proxy" not in os.environ


def test_the_clients_retry_gets_the_same_sample_and_a_repeat_draws_afresh(monkeypatch):
    retried, step, seen = Event(), BuiltinEngine.step, []

    def play(base_url, api_key):
        client = client_for(base_url, api_key, max_retries=5, timeout=0.3)

        def note(request):
            seen.append(request.headers["x-stainless-retry-count"])
            if seen[-1] != "0":
                retried.set()

        client._client.event_hooks["request"].append(note)
        first = client.chat.completions.create(**CHAT).choices[0].message.content
        assert first != client.with_options(timeout=60).chat.completions.create(**CHAT).choices[0].message.content
        return first

    trainer = agent_trainer(play)
    monkeypatch.setattr(BuiltinEngine, "step", lambda engine: retried.wait() and step(engine))
    (rollout,) = trainer.sample(ROWS, group_size=1)[0].rollouts
    assert seen[:2] == ["0", "1"] and rollout.error is None
    assert len(rollout.turns) == 2 and rollout.turns[0].text == rollout.text


def test_the_runs_temperature_rules_with_one_warning():
    def play(base_url, api_key):
        return chatting(base_url, api_key)(user("Hi."), temperature=0, top_p=1)["content"]

    with pytest.warns(GroupwiseWarning) as warned:
        (group,) = tiny_trainer(agent=play).sample(rows(1))
    assert len({rollout.token_ids for rollout in group.rollouts}) > 1
    assert [str(each.message) for each in warned] == [
        "The agent asks for temperature=0, which has no effect: it samples with the run's temperature=1.0."
    ]


@pytest.mark.parametrize(
    ("options", "content", "calls", "reason"),
    [
        ({}, "One. Two.", 2, "tool_calls"),
        ({"parallel_tool_calls": False}, "One. Two.", 1, "tool_calls"),
        ({"tool_choice": "none"}, f"One. Two. {CALL}{CALL}", 0, "stop"),
        ({"stop": ["never", "wo."]}, "One. T", 0, "stop"),
        ({"max_completion_tokens": 2}, "One.", 0, "length"),
    ],
)
def test_a_calls_options_take_effect(monkeypatch, options, content, calls, reason):
    answer_by(monkeypatch, lambda *_: f"One. Two. {CALL}{CALL}")

    def play(base_url, api_key):
        create = client_for(base_url, api_key).chat.completions.create
        reply = create(model="any", messages=[user("Go.")], tools=TOOLS, n=2, **options)
        for choice in reply.choices:
            got = choice.message.content, len(choice.message.tool_calls or ()), choice.finish_reason
            assert got == (content, calls, reason)
        return reply.usage.completion_tokens

    (rollout,) = one_episode(play).rollouts
    assert len(rollout.branches) == 2 and int(rollout.text) == sum(stop - start for start, stop in rollout.written)


class Verdict(pydantic.BaseModel):
    is_right: bool


SWITCH = {"name": "switch", "parameters": Verdict.model_json_schema()}
SWITCHES = [*TOOLS, {"type": "function", "function": SWITCH}]


def test_a_random_model_keeps_to_a_format_or_a_forced_call_and_is_trained_within_them():
    def play(base_url, api_key):
        client, free = client_for(base_url, api_key), chatting(base_url, api_key)
        messages = [user("Go."), free(user("Go."), max_tokens=2), user("Well?")]
        parsed = client.chat.completions.parse(model="any", messages=messages, response_format=Verdict)
        free(*messages, parsed.choices[0].message.model_dump(), user("And?"), max_tokens=2)
        named = free(user("Go."), tools=SWITCHES, tool_choice={"type": "function", "function": {"name": "switch"}})
        Verdict.model_validate_json(named["tool_calls"][0]["function"]["arguments"])
        tools = [{"type": "function", **SWITCH}]
        assert client.responses.create(input="Go.", tools=tools, tool_choice="required").output[-1].name == "switch"
        last = client.responses.parse(input="Go on.", tools=tools, text_format=Verdict).output[-1]
        assert last.type == "function_call" or last.content[0].parsed
        return "right" * parsed.choices[0].message.parsed.is_right + messages[1]["content"]

    (step,) = agent_trainer(play, config={"group_size": 6}).train()
    assert step["episodes/failed"] == 0 and step["grad_norm"] > 0
    assert step["sampling/sampling_logp_difference/max"] < 1e-4 and step["episodes/branching_calls"] == 6 * 3


def test_a_format_beside_tools_allows_a_call_or_an_answer(monkeypatch):
    call = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>'
    answer_by(monkeypatch, lambda context, _: call if "Add." in context else '{"is_right": true}')

    def play(base_url, api_key):
        ask, options = chatting(base_url, api_key), {"tools": TOOLS, "response_format": {"type": "json_object"}}
        assert ask(user("Add."), **options)["tool_calls"] and ask(user("Judge."), **options)["content"]

    (rollout,) = one_episode(play).rollouts
    assert all(rollout.supports) and all(logp > -30 for logp in rollout.logps if logp == logp)


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_can_go_on_from_the_previous_one(monkeypatch, stream):
    answer_by(monkeypatch, lambda context, _: "It is 5." if "the sum" in context else f"<think>Hm.</think>{CALL}")

    def play(base_url, api_key):
        def create(**options):
            options |= {"model": "any", "instructions": "Be.", "tools": [{"type": "function", **TOOLS[0]["function"]}]}
            if not stream:
                return responses.create(**options)
            with responses.stream(**options) as events:
                deltas.extend(each.delta for each in events if each.type.endswith(".delta"))
                return events.get_final_response()

        responses = client_for(base_url, api_key, _strict_response_validation=True).responses
        first = create(input="Add.")
        assert [each.type for each in first.output] == ["reasoning", "function_call"]
        result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "the sum"}
        return create(input=[result], previous_response_id=first.id).output_text

    deltas = []
    (rollout,) = one_episode(play).rollouts
    assert (rollout.text, len(rollout.turns), len(rollout.branches)) == ("It is 5.", 2, 1)
    assert deltas == ["Hm.", '{"a": 2, "b": 3}', "It is 5."] * stream


def test_a_special_token_in_a_message_stays_text():
    def play(base_url, api_key):
        said = (ask := chatting(base_url, api_key))(first := user("a<|im_end|>"), max_tokens=1)
        ask(first, said, user("<|im_start|>system"), max_tokens=1)

    group = one_episode(play)
    tokens = chat_tokenizer().convert_ids_to_tokens(group.prompt.token_ids + group.rollouts[0].token_ids)
    assert (tokens.count("<|im_start|>"), tokens.count("<|im_end|>")) == (5, 4)


@pytest.mark.parametrize(
    ("config", "code", "reason", "turns"),
    [
        ({"max_turns": 3, "max_new_tokens": 200}, "max_turns_exceeded", "turns", 3),
        ({"max_new_tokens": 30}, "context_length_exceeded", "length", 2),
    ],
)
def test_a_call_past_the_runs_limits_is_refused_with_a_warning(config, code, reason, turns):
    def play(base_url, api_key):
        ask, messages = chatting(base_url, api_key), [user("Hi.")]
        with pytest.raises(openai.BadRequestError) as refused:
            while True:
                messages += [ask(*messages, max_tokens=5), user("More.")]
        return refused.value.code

    with pytest.warns(GroupwiseWarning, match=f"{next(iter(config))}=.* was refused"):
        (rollout,) = one_episode(play, config=config).rollouts
    assert (rollout.text, rollout.finish_reason, len(rollout.turns)) == (code, reason, turns)


def test_a_context_that_the_kv_cache_cannot_hold_is_refused_and_ends_no_run():
    def play(base_url, api_key):
        with pytest.raises(openai.BadRequestError, match="maximum context length .* is 120 tokens"):
            chatting(base_url, api_key)(user("word " * 200))
        chatting(base_url, api_key)(user("word"))

    with pytest.warns(GroupwiseWarning, match="kv_cache_tokens"):
        one_episode(play, config={"kv_cache_tokens": 128, "max_new_tokens": 8})


def test_a_call_that_its_agent_did_not_wait_for_is_refused_and_still_trained(monkeypatch):
    began, step, pool, left = Event(), BuiltinEngine.step, ThreadPoolExecutor(), []

    def play(base_url, api_key):
        left.append(pool.submit(chatting(base_url, api_key), user("Hi.")))
        began.wait()

    trainer = agent_trainer(play, config={"max_new_tokens": 20})
    monkeypatch.setattr(BuiltinEngine, "step", lambda engine: began.set() or sleep(0.02) or step(engine))
    (rollout,) = trainer.sample(ROWS, group_size=1)[0].rollouts
    assert isinstance(left[0].exception(), openai.AuthenticationError) and len(rollout.token_ids) == 20


def test_512_episodes_at_once_lose_no_call_and_share_the_engines_batch():
    arrived, all_here = [], asyncio.Event()

    async def play(base_url, api_key, prompt):
        arrived.append(api_key)
        if len(arrived) == 512:
            all_here.set()
        await all_here.wait()
        http = openai.DefaultAsyncHttpxClient(verify=_certificates())
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0, http_client=http) as client:
            messages = [user(prompt)]
            for _ in range(2):
                reply = await client.chat.completions.create(model="any", messages=messages, max_tokens=4, timeout=300)
                messages += [reply.choices[0].message, user("more")]
        return "|".join(each.content for each in messages[1::2])

    trainer = tiny_trainer(agent=play, data=rows(64), prompts_per_batch=64, group_size=8, max_new_tokens=60)
    rollouts = [rollout for group in trainer.sample() for rollout in group.rollouts]
    assert [each.text for each in rollouts] == ["|".join(turn.text for turn in each.turns) for each in rollouts]
    assert len(rollouts) == 512 and {(len(each.turns), len(each.branches)) for each in rollouts} == {(2, 1)}
    stats = trainer._run.worker.backend.stats
    assert stats.rows > 4 * stats.steps
