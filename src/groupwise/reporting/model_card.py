"""Writes a saved model's README.md: how to load it and how to prompt it, as it was in training."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from pprint import pformat
from typing import Any

from groupwise.errors import warn
from groupwise.files import replace_text
from groupwise.reporting.run_folder import EVALUATIONS, read_lines, read_run

_MARK = "<!-- Written by groupwise. Remove this line to keep your edits. -->"
_GROUPS_READ = 32


def write_card(run: Path, step: int, folder: Path, dtype: str) -> None:
    """Describes the model in `folder`, which is that `step` of the `run`. A README of the user's own is left alone."""
    file = folder / "README.md"
    if file.exists() and _MARK.encode() not in file.read_bytes():
        warn(f"{file} is not ours, so it was left alone. The model card is in MODEL_CARD.md beside it.")
        file = folder / "MODEL_CARD.md"
    replace_text(file, "\n\n".join(_paragraphs(run, step, folder, dtype)) + "\n")


def _paragraphs(run: Path, step: int, folder: Path, dtype: str) -> Iterator[str]:
    stored = read_run(run)
    recipe, inputs = stored["recipe"], stored.get("inputs", {})
    config, groups = recipe["config"], list(islice(read_lines(run / "rollouts.jsonl"), _GROUPS_READ))
    is_on_the_hub = bool(inputs.get("model", {}).get("revision"))
    base = recipe["model"] if is_on_the_hub else Path(recipe["model"]).name
    yield (
        "---\nlibrary_name: transformers\n"
        + f"base_model: {json.dumps(base)}\n" * is_on_the_hub
        + "tags: [groupwise]\n---"
    )
    yield _MARK
    kind = "A LoRA adapter for" if (folder / "adapter_config.json").exists() else "A fine-tune of"
    yield f"# {kind} {_code(base)}"
    yield f"This is step {step:,} of a groupwise run. {_held_out(run, step)}".strip()

    system = config["system_prompt"] or _shared_system_prompt(groups)
    is_chat = (
        any("prompt_messages" in each for each in groups)
        if groups
        else bool(system or config["use_chat_template"] or "conversations" in recipe or "tools" in recipe)
    )
    yield "## Use it as it was trained"
    yield f"Load it in `{dtype}`, since another type rounds the weights otherwise than in training. " + (
        "It needs its chat template, which is saved here"
        + (", and **this system prompt**. Without that it may answer much worse." if system else ".")
        if is_chat
        else "It was trained on plain text, without a chat template."
    )
    if template := config["prompt_template"]:
        yield "Its prompts had this form, with a column of the data in each pair of braces:"
        yield _block("text", template)
    if narrowing := {name: config[name] for name in ("constraint", "thinking_budget") if config.get(name) is not None}:
        yield "It was sampled under these settings of groupwise's, which the call below does not apply:"
        yield _block("json", json.dumps(narrowing, indent=2, ensure_ascii=False))
    if "environment" in recipe:
        yield f"It was trained on episodes in the environment {_code(recipe['environment'])}."
    if "agent" in recipe:
        yield f"It was trained in the agent {_code(recipe['agent'])}, whose prompts and tools the call below lacks."
    has_vision = any("images" in each for each in groups) or any(folder.glob("*processor_config.json"))
    tools, before = inputs.get("tools"), ""
    if listing := inputs.get("tools_as_text"):
        yield f"The template lists no tools, so training put them in the {'system' if system else 'user'} message."
        tools, system, before = None, system and f"{system}\n\n{listing}", f"{listing}\n\n" * (not system)
    messages = [
        *[f'{{"role": "system", "content": {system!r}}}'] * bool(system),
        f'{{"role": "user", "content": {f"{before!r} + " * bool(before)}prompt}}',
    ]
    yield _block("python", "\n".join(_example(folder, dtype, config, messages * is_chat, tools, has_vision)))


def _example(
    folder: Path, dtype: str, config: Mapping[str, Any], messages: list[str], tools: Any, has_vision: bool
) -> Iterator[str]:
    loader = "AutoModelForImageTextToText" if has_vision else "AutoModelForCausalLM"
    trust = ", trust_remote_code=True" * config.get("trust_remote_code", False)
    yield f"import torch\nfrom transformers import {loader}, AutoTokenizer\n"
    yield f"folder = {str(folder)!r}"
    yield f"model = {loader}.from_pretrained(folder, dtype=torch.{dtype}{trust})"
    yield f"tokenizer = AutoTokenizer.from_pretrained(folder{trust})\n"
    yield f"prompt = {config['prompt_template'] or 'Your prompt'!r}"
    if messages:
        yield "messages = ["
        yield from (f"    {each}," for each in messages)
        yield "]"
        options = {
            "add_generation_prompt": True,
            **({"tools": tools} if tools else {}),
            **(config["chat_template_kwargs"] or {}),
        }
        yield f"options = {pformat(options, width=110, sort_dicts=False)}"
        yield 'inputs = tokenizer.apply_chat_template(messages, return_dict=True, return_tensors="pt", **options)'
    else:
        yield 'inputs = tokenizer(prompt, return_tensors="pt")'
    stops = f", stop_strings={list(config['stop_strings'])!r}, tokenizer=tokenizer" * bool(config["stop_strings"])
    yield f"output = model.generate(**inputs, max_new_tokens={config['max_new_tokens']}, do_sample=False{stops})"
    yield 'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))'


def _shared_system_prompt(groups: list[dict[str, Any]]) -> Any:
    """Returns the system message that the data's rows began with, if it is the same in all of these."""
    firsts = [each.get("prompt_messages", [{}])[0] for each in groups]
    return (
        firsts[0]["content"]
        if firsts and firsts[0].get("role") == "system" and firsts.count(firsts[0]) == len(firsts)
        else None
    )


def _held_out(run: Path, step: int) -> str:
    records, sentences = list(read_lines(run / EVALUATIONS)), []
    for last in {each["set"]: each for each in records if each["step"] == step}.values():
        first = next(each for each in records if (each["set"], each["checksum"]) == (last["set"], last["checksum"]))
        before = f", against {first['metrics']['reward']:.3f} at step {first['step']:,}" * (first["step"] < step)
        where = f" on {_code(last['set'])}" if last["set"] else ""
        sentences.append(f"Its held-out reward{where} is {last['metrics']['reward']:.3f}{before}.")
    return " ".join(sentences)


def _fence(text: str, least: int) -> str:
    """Returns more backticks than the text has in a row, so that it cannot end its block."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    fence, line = _fence(text, 1), " ".join(text.split())
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def _block(language: str, text: str) -> str:
    return f"{(fence := _fence(text, 3))}{language}\n{text}\n{fence}"
