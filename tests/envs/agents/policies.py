"""Trainers with an agent, a policy that answers by a rule, and agents that several tests play."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count
from ssl import create_default_context

import numpy as np
import openai

from groupwise import TrainConfig, Trainer
from groupwise.engine.request import Request
from tests.chats import chat_tokenizer, dictate
from tests.tiny import tiny_model

ROWS = [{"question": "Add 2 and 3.", "answer": "5"}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'
NUMBER = {"type": "integer"}
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}}}
TOOLS = [{"type": "function", "function": ADD}]

_certificates = cache(create_default_context)  # which each client would otherwise load


def client_for(base_url, api_key, **options):
    http = openai.DefaultHttpxClient(verify=_certificates())
    return openai.OpenAI(base_url=base_url, api_key=api_key, http_client=http, **{"max_retries": 0} | options)


def user(text):
    return {"role": "user", "content": text}


def chatting(base_url, api_key):
    """Returns a function from messages to the assistant's message, as a dict."""
    client = client_for(base_url, api_key)

    def ask(*messages, **options):
        reply = client.chat.completions.create(model="any", messages=messages, **options)
        return reply.choices[0].message.model_dump(exclude_none=True)

    return ask


def length(completion):
    return len(completion)


def agent_trainer(agent, rewards=length, data=ROWS, *, template=None, tokenizer=None, config=(), **arguments):
    """A tiny random model with SmolLM2's vocabulary."""
    settings = {"steps": 1, "prompts_per_batch": 1, "group_size": 2, "max_new_tokens": 200, "progress": False}
    tokenizer = tokenizer or chat_tokenizer(template)
    return Trainer(
        tiny_model(vocab_size=len(tokenizer), max_position_embeddings=4096),
        data,
        rewards,
        agent=agent,
        tokenizer=tokenizer,
        config=TrainConfig(device="cpu", learning_rate=1e-2, **settings | dict(config)),
        **{"objective": "grpo"} | arguments,
    )


def answer_by(monkeypatch, rule, tokenizer=None, ending="<|im_end|>"):
    """Has the policy write `rule(context, number)`, from the text before its turn and a number for its episode."""
    tokenizer, usual = tokenizer or chat_tokenizer(), Request.draws
    dictate(monkeypatch, None)
    monkeypatch.setattr("groupwise.rollout.sampler._ORDERS", count())

    def draws(request, count):
        if request.prompt.source == "A trial":
            return usual(request, count)
        context = tokenizer.decode([*request.prompt.token_ids, *request.token_ids[: request.turn_start]])
        turn = tokenizer.encode(rule(context, request.order) + ending, add_special_tokens=False)
        return np.array([*turn[len(request.token_ids) - request.turn_start :], *[0] * count][:count], float)

    monkeypatch.setattr(Request, "draws", draws)


def one_episode(agent, **options):
    """Returns a group of one rollout, which has not failed."""
    (group,) = agent_trainer(agent, **options).sample(ROWS, group_size=1)
    assert group.rollouts[0].error is None
    return group


def branching(base_url, api_key, prompt):
    """Goes on, retries from an earlier turn, calls sub-agents at once, and summarises. Each turn has a few tokens."""
    ask, start = chatting(base_url, api_key), [user(prompt)]
    first = [*start, ask(*start, max_tokens=4)]
    second = ask(*first, user("go on"), max_tokens=3)
    retried = ask(*first, user("no, again"), max_tokens=5)
    with ThreadPoolExecutor() as pool:
        helped = [*pool.map(lambda task: ask(user(task), max_tokens=3), ("help", f"check {second['content']}"))]
    summary = [user("so far " + json.dumps([each["content"] for each in (retried, *helped)]))]
    return ask(*summary, ask(*summary, max_tokens=2), user("end"), max_tokens=4)["content"]
