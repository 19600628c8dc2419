"""The calculator task's agent, on the OpenAI Agents SDK: pip install openai-agents."""

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool
from task import calculate

solver = Agent(name="Solver", tools=[function_tool(calculate)])


async def play(base_url: str, api_key: str, model: str, prompt: str) -> str:
    provider = OpenAIProvider(base_url=base_url, api_key=api_key)
    config = RunConfig(model=model, model_provider=provider, tracing_disabled=True)
    return (await Runner.run(solver, prompt, max_turns=2, run_config=config)).final_output
