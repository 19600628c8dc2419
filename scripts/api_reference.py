"""Writes docs/api.md from the docstrings of the public names: python -m scripts.api_reference."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import groupwise

PAGE = Path(__file__).parents[1] / "docs/api.md"
_INTRODUCTION = """\
# API reference

These are the public names, after `import groupwise as gw`. `scripts/api_reference.py` builds this page from their
docstrings. [Migrating](migrating.md) covers `groupwise.compat`.
"""
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:(?:    .*)?(?:\n|$))+)", re.MULTILINE)
_WITHOUT_A_CONSTRUCTOR = (
    "EndEpisode",
    "GroupwiseError",
    "GroupwiseWarning",
    "Objective",
    "Prompt",
    "Rollout",
    "Scores",
    "TrainConfig",
)
_WITH_METHODS = ("Trainer", "Objective", "ReasoningGym")
_WIDTH = 110


def page() -> str:
    names = sorted(set(groupwise.__all__) - {"__version__"}, key=lambda name: (name != "Trainer", name.lower()))
    entries = [entry for name in names for entry in _entries(name, getattr(groupwise, name))]
    for name in groupwise.rewards.__all__:
        entries.append(_entry("##", f"gw.rewards.{name}", getattr(groupwise.rewards, name)))
    return "\n".join([_INTRODUCTION, *entries])


def _entries(name: str, value: Any) -> Iterator[str]:
    yield _entry("##", f"gw.{name}", value, signed=name not in _WITHOUT_A_CONSTRUCTOR)
    for member, raw in vars(value).items() if name in _WITH_METHODS else ():
        is_public = not member.startswith("_") or member == "__call__"
        if is_public and (callable(getattr(value, member)) or isinstance(raw, property)):
            yield _entry("###", f"{name}.{member}", getattr(value, member), signed=not isinstance(raw, property))


def _entry(level: str, name: str, value: Any, *, signed: bool = True) -> str:
    text = inspect.getdoc(value)
    if not text:
        raise SystemExit(f"{name} has no docstring.")
    call = f"```text\n{_signature(name, value)}\n```\n\n" if signed else ""
    return f"{level} `{name}`\n\n{call}{_markdown(text)}\n"


def _signature(name: str, value: Any) -> str:
    parameters = inspect.signature(value).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    if len(line := f"{name}{inspect.Signature(bare)}") <= _WIDTH:
        return line
    lines = [f"{name}("]
    for part in str(inspect.Signature(bare))[1:-1].split(", "):
        if len(lines) == 1 or len(lines[-1]) + len(part) > _WIDTH:
            lines.append("   ")
        lines[-1] += f" {part},"
    return "\n".join([*lines, ")"])


def _markdown(docstring: str) -> str:
    """Turns the sections of a docstring into lists, and keeps tags such as <think> visible."""

    def section(match: re.Match[str]) -> str:
        items = [" ".join(item.split()) for item in re.split(r"\n(?=    \S)", match[2]) if item.strip()]
        if match[1] == "Returns":
            return f"Returns: {' '.join(items)}\n\n"
        return "".join(re.sub(r"^([\w*, ]+):", r"- `\1`:", item) + "\n" for item in items) + "\n"

    text = _SECTION.sub(section, docstring).strip()
    return re.sub(r"`[^`]*`|(<)", lambda match: r"\<" if match[1] else match[0], text)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
