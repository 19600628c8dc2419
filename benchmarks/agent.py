"""What both trainers get for the `agent` workload: a tool, and a tokenizer under which every turn is a call to it.

SmolLM2 calls no tools by itself, so the number of turns would otherwise be a matter of luck.
"""

import json
import zlib
from typing import Any

from benchmarks.workloads import MODEL

_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% if loop.first and tools %}Tools: {{ tools | tojson }}{% endif %}"
    "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_EVERY_TURN_IS_A_CALL = {
    "start_anchor": "<|im_start|>assistant\n",
    "defaults": {"role": "assistant"},
    "fields": {
        "tool_calls": {
            "close": "<|im_end|>",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "search", "arguments": {"query": "{content}"}}},
        }
    },
}


def search(query: str) -> str:
    """Look something up.

    Args:
        query: What to look for.
    """
    return f"Note {zlib.crc32(query.encode()) % 1000}: check each step, then go on."


async def searcher(base_url: str, api_key: str, prompt: list[Any], tools: list[Any], turns: int) -> str:
    """Plays the same episode as an agent would: on the openai package, with a client for each episode."""
    from openai import AsyncOpenAI

    client, messages = AsyncOpenAI(base_url=base_url, api_key=api_key), prompt
    for _ in range(turns):
        message = (await client.chat.completions.create(model="any", messages=messages, tools=tools)).choices[0].message
        if not message.tool_calls:
            break
        messages.append(message)
        for call in message.tool_calls:
            result = search(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content or ""


def agent_tokenizer() -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.chat_template, tokenizer.response_template = _CHAT_TEMPLATE, _EVERY_TURN_IS_A_CALL
    return tokenizer
