"""Flattens a run's settings, inputs and code into rows that can be compared between runs."""

import json
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from typing import Any

from groupwise.redaction import redacted
from groupwise.reporting.diagnosis.comparison import Evaluation, comparable
from groupwise.reporting.report.paths import without_folders
from groupwise.reporting.report.stored import StoredRun

_PROSE = ("system_prompt", "prompt_template", "stop_strings")  # in which a slash starts no path
_NOT_WRITTEN = "FILL IN: "


def settings_of(run: StoredRun, evaluations: Iterable[Evaluation]) -> dict[str, str]:
    """Returns each setting as text, by its name. A nested one has a dotted name, such as peft_config.r."""
    recipe, written, inputs = dict(run.recipe), run.written_recipe, run.about.get("inputs", {})
    config, objective = recipe.pop("config"), recipe.pop("objective")
    rows = list(_flattened(recipe))
    for key in ("rewards", "tools", "environment", "agent", "data", "conversations"):
        rows += _flattened({key: _arguments(written.get(key))})
    rows += (
        (f"{name}: code and settings", sha256(value.encode()).hexdigest()[:16])
        for name, value in run.about.get("code", {}).items()
    )
    for key in ("model", "ref_model", "teacher", "tokenizer"):
        rows += _flattened({key: {name: value for name, value in inputs.get(key, {}).items() if name != "name"}})
    rows += ((f"checksum of the {name}", value) for name, value in inputs.get("data_checksums", {}).items())
    for source in inputs.get("data", ()):
        rows += ((f"SHA-256 of {without_folders(file)}", each[:16]) for file, each in source.get("sha256", {}).items())
        rows += [(f"revision of {without_folders(source['name'])}", source.get("revision"))] * ("revision" in source)
    rows += _flattened({"evaluate": written.get("evaluate", {})})
    for name, (*_, last) in comparable(evaluations).items():
        prefix = "evaluate" if name is None else f"evaluate.{name}"
        rows += [(f"{prefix}.rows", last["metrics"].get("rows")), (f"{prefix}.checksum", last["checksum"])]
    rows += [*_flattened(objective), *_flattened(config)]
    rows += ((f"{name} version", version) for name, version in run.versions.items())
    return {name: _text(value, is_prose=name in _PROSE) for name, value in rows}


def _arguments(written: Any) -> dict[str, Any]:
    """Returns what recipe.yaml adds to the names of rewards, tools or sources: the arguments of those that have any."""
    entries = [each for each in (written if isinstance(written, list) else [written]) if isinstance(each, Mapping)]
    names = [str(next(iter(each), "")) for each in entries]
    is_by_name = len(set(names)) == len(names) and "data" not in names
    if is_by_name:
        return {name.rpartition(":")[2]: value for each in entries for name, value in each.items()}
    return {str(number): each for number, each in enumerate(entries, start=1)}


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _text(value: Any, *, is_prose: bool) -> str:
    if isinstance(value, list) and value and not is_prose and not any(isinstance(each, list | dict) for each in value):
        return ", ".join(_text(each, is_prose=False) for each in value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if is_prose else without_folders(redacted(text.removeprefix(_NOT_WRITTEN)))
