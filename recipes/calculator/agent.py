"""The calculator task's agent, on the OpenAI Agents SDK: pip install openai-agents."""

from typing import Any

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool
from task import calculate, random_calls

calculator = function_tool(calculate)
solver = Agent(name="Solver", tools=[calculator])


async def play(base_url: str, api_key: str, model: str, prompt: str) -> str:
    provider = OpenAIProvider(base_url=base_url, api_key=api_key)
    config = RunConfig(model=model, model_provider=provider, tracing_disabled=True)
    return (await Runner.run(solver, prompt, max_turns=2, run_config=config)).final_output


def warm_start_rows() -> list[dict[str, Any]]:
    """The warm start's conversations, with the tool described as the SDK describes it to the model."""
    schema = {
        "name": calculator.name,
        "description": calculator.description,
        "parameters": calculator.params_json_schema,
    }
    return [row | {"tools": [schema]} for row in random_calls()]
