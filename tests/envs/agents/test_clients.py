"""Agents written the ordinary way on real clients and frameworks. Only their base URL and key come from the trainer."""

import json

import openai
import pytest

from groupwise.rewards import final_number
from tests.envs.agents.policies import CALL, TOOLS, agent_trainer, answer_by


@pytest.fixture(autouse=True)
def nothing_is_traced(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


def add(a: int, b: int) -> str:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return f"the sum is {a + b}"


def _results(message):
    for call in message.tool_calls or ():
        yield {"role": "tool", "tool_call_id": call.id, "content": add(**json.loads(call.function.arguments))}


def plain(base_url, api_key, question):
    client, messages = openai.OpenAI(base_url=base_url, api_key=api_key), [{"role": "user", "content": question}]
    while True:
        message = client.chat.completions.create(model="gpt-4o", messages=messages, tools=TOOLS).choices[0].message
        if not message.tool_calls:
            return message.content
        messages += [message, *_results(message)]


async def asynchronous(base_url, api_key, question, model):
    client, items = openai.AsyncOpenAI(base_url=base_url, api_key=api_key), [{"role": "user", "content": question}]
    tools = [{"type": "function", **each["function"]} for each in TOOLS]
    while True:
        response = await client.responses.create(model=model, input=items, tools=tools)
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        items += response.output
        for call in calls:
            output = add(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": output})


def streaming(base_url, api_key, question):
    client, messages = openai.OpenAI(base_url=base_url, api_key=api_key), [{"role": "user", "content": question}]
    while True:
        options = {"model": "gpt-4o", "messages": messages, "tools": TOOLS, "stream_options": {"include_usage": True}}
        with client.chat.completions.stream(**options) as stream:
            completion = stream.get_final_completion()
        assert completion.usage.completion_tokens > 0
        if not (message := completion.choices[0].message).tool_calls:
            return message.content
        messages += [message, *_results(message)]


def _agents_sdk(base_url, api_key, **options):
    agents = pytest.importorskip("agents")
    agent = agents.Agent(name="Adder", instructions="Use the tool.", tools=[agents.function_tool(add)])
    provider = agents.OpenAIProvider(base_url=base_url, api_key=api_key, **options)
    return agents.Runner, agent, agents.RunConfig(model_provider=provider)


async def agents_sdk(base_url, api_key, question):
    runner, agent, config = _agents_sdk(base_url, api_key)
    return (await runner.run(agent, question, run_config=config)).final_output


def agents_sdk_on_chats(base_url, api_key, question):
    runner, agent, config = _agents_sdk(base_url, api_key, use_responses=False)
    return runner.run_sync(agent, question, run_config=config).final_output


async def agents_sdk_streamed(base_url, api_key, question):
    runner, agent, config = _agents_sdk(base_url, api_key)
    result = runner.run_streamed(agent, question, run_config=config)
    assert [event async for event in result.stream_events()]
    return result.final_output


def langgraph(base_url, api_key, question):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    model = ChatOpenAI(model="gpt-4o", base_url=base_url, api_key=api_key).bind_tools([add])
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([add]))
    graph.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges("model", tools_condition)
    return graph.compile().invoke({"messages": [("user", question)]})["messages"][-1].content


def _smolagents(kind, base_url, api_key, question):
    import smolagents

    model = smolagents.OpenAIModel("gpt-4o", api_base=base_url, api_key=api_key)
    return getattr(smolagents, kind)([smolagents.tool(add)], model, verbosity_level=-1).run(question)


def smolagents_calling(base_url, api_key, question):
    return _smolagents("ToolCallingAgent", base_url, api_key, question)


def smolagents_coding(base_url, api_key, question):
    return _smolagents("CodeAgent", base_url, api_key, question)


_FINAL = '<tool_call>\n{"name": "final_answer", "arguments": {"answer": "%d"}}\n</tool_call>'
_CODE = ("Thought: Add.\n<code>\nprint(add(2, 3))\n</code>", "Thought: Done.\n<code>\nfinal_answer(%d)\n</code>")


@pytest.mark.filterwarnings("ignore:.*(started a branch|has no effect)")
@pytest.mark.parametrize(
    ("agent", "package", "turns", "branches"),
    [
        *((each, "openai", (CALL, "It is %d."), 0) for each in (plain, asynchronous, streaming)),
        *((each, "agents", (CALL, "It is %d."), 0) for each in (agents_sdk, agents_sdk_on_chats, agents_sdk_streamed)),
        (langgraph, "langchain_openai", (CALL, "It is %d."), 0),
        (smolagents_calling, "smolagents", (CALL, _FINAL), 2),  # both send their calls back as prose
        (smolagents_coding, "smolagents", _CODE, 2),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_trains_with_only_its_base_url_and_key_changed(monkeypatch, agent, package, turns, branches):
    pytest.importorskip(package)
    answer_by(monkeypatch, lambda context, n: turns[1] % (5 + n % 2) if "the sum is 5" in context else turns[0])
    (step,) = agent_trainer(agent, final_number, template="qwen2_5", config={"max_new_tokens": 400}).train()
    assert (step["episodes/failed"], step["episodes/mean_turns"], step["reward"]) == (0, 2, 0.5)
    assert step["episodes/branching_calls"] == branches
    assert step["grad_norm"] > 0 and step["sampling/sampling_logp_difference/max"] < 1e-4
