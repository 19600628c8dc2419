"""SmolLM2's tokenizer under chat templates with the habits of other models, and a policy that follows a script."""

from copy import deepcopy
from functools import cache
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from groupwise import TrainConfig, Trainer
from groupwise.engine import builtin, hf_generate
from groupwise.engine.request import Request
from groupwise.engine.sampler import Draws
from tests.tiny import SMOLLM, tiny_model

_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def chatml(content="{{ m.content }}", end="<|im_end|>\n", prompt=_PROMPT, first=""):
    return first + "{% for m in messages %}<|im_start|>{{ m.role }}\n" + content + end + "{% endfor %}" + prompt


def with_calls(call):
    listing = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    loop = "{% for each in m.tool_calls %}{% set f = each.function %}" + call + "{% endfor %}"
    return chatml("{{ m.content }}" + loop, first=listing)


_EACH_ARGUMENT = "{% for key, value in f.arguments.items() %}"
TEMPLATES = {
    "plain": chatml(),
    "drops reasoning": chatml("{{ m.content if loop.last else m.content.split('</think>')[-1] }}"),
    "prefills think": chatml(
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}",
        prompt="{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}",
    ),
    "closes the last turn": chatml(
        end="{{ '<|endoftext|>' if loop.last and not add_generation_prompt else '<|im_end|>\n' }}"
    ),
    "tags everything": chatml("{% generation %}{{ m.content }}{% endgeneration %}"),
    "has no end token": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}",
    "wants parts": chatml("{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "json calls": with_calls("<call>\n{{ f | tojson }}\n</call>"),
    "bare calls": with_calls('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
    "function tags": with_calls(
        "<tool_call>\n<function={{ f.name }}>\n" + _EACH_ARGUMENT + "<parameter={{ key }}>\n{{ value }}\n</parameter>\n"
        "{% endfor %}</function>\n</tool_call>"
    ),
    "key tags": with_calls(
        "<tool_call>{{ f.name }}\n" + _EACH_ARGUMENT + "<arg_key>{{ key }}</arg_key>\n<arg_value>{{ value }}"
        "</arg_value>\n{% endfor %}</tool_call>"
    ),
    "python calls": with_calls("[{{ f.name }}(" + _EACH_ARGUMENT + "{{ key }}={{ value }}{% endfor %})]"),
}


@cache
def _stock():
    return AutoTokenizer.from_pretrained(SMOLLM)


def _published(name):
    """TRL's package holds copies of them."""
    return (Path(pytest.importorskip("trl").__file__).parent / f"chat_templates/{name}.jinja").read_text()


@cache
def chat_tokenizer(template=None):
    """With None, its own template, which has no generation tags and no tools. Other names are of real models'."""
    if template is None:
        return _stock()
    tokenizer = deepcopy(_stock())
    tokenizer.chat_template = TEMPLATES.get(template) or _published(template)
    return tokenizer


def chat(*contents):
    """The user's and the assistant's, in turn."""
    return [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), contents)]


def chat_trainer(data=None, rewards=(), *, template=None, tokenizer=None, kind="llama", config=(), **arguments):
    """A tiny random model with the whole vocabulary."""
    settings = {"steps": 1, "prompts_per_batch": 1, "max_new_tokens": 200, "progress": False, "device": "cpu"}
    settings |= {} if "conversations" in arguments else {"group_size": 2}
    return Trainer(
        tiny_model(kind, vocab_size=len(_stock())),
        data,
        rewards,
        tokenizer=tokenizer or chat_tokenizer(template),
        config=TrainConfig(**settings | dict(config)),
        **{"objective": "grpo"} | arguments,
    )


def dictate(monkeypatch, tokens_for):
    """Has each request write `tokens_for(request)`, which is called once for it. Log-probs stay the model's own."""
    scripts, usual = {}, Request.draws

    def draws(request, count):
        if request.prompt.source == "A trial":
            return usual(request, count)
        if request not in scripts:
            scripts[request] = [*tokens_for(request)]
        return np.array([*scripts[request][request.drawn :], *[0] * count][:count], float)

    def draw(logits, draws, settings, *_):
        logps = (logits.float() / (settings.temperature or 1)).log_softmax(-1)
        return Draws(tokens := draws.long(), logps.gather(1, tokens[:, None])[:, 0])

    monkeypatch.setattr(Request, "draws", draws)
    for engine, name in ((builtin, "draw"), (builtin, "draw_on_cpu_kernels"), (hf_generate, "draw")):
        monkeypatch.setattr(engine, name, draw)


def follow_scripts(monkeypatch, *scripts):
    """Each episode in turn writes one script: a list of turns, as text or ids."""
    waiting = cycle(scripts)

    def ids(turn):
        return turn if isinstance(turn, list) else _stock().encode(turn + "<|im_end|>")

    dictate(monkeypatch, lambda _: (token for turn in next(waiting) for token in ids(turn)))
