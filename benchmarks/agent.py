"""What both trainers get for the `agent` workload: a tool, and a tokenizer under which every turn is a call to it.

SmolLM2 calls no tools by itself, so the number of turns would otherwise be a matter of luck.
"""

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


def agent_tokenizer() -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.chat_template, tokenizer.response_template = _CHAT_TEMPLATE, _EVERY_TURN_IS_A_CALL
    return tokenizer
