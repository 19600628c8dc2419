"""Records which models and data a run read, by absolute path, hub revision and hash."""

import os
import re
from collections.abc import Mapping
from hashlib import file_digest
from typing import Any

from groupwise.data.feed import Feed
from groupwise.data.files.shards import shards
from groupwise.data.source import Source, sources_of
from groupwise.model.loading import ModelSource, hub_commit
from groupwise.rollout.task import Task


def located(name: str | os.PathLike[str]) -> str:
    """Returns a path or pattern as it reads from any folder."""
    return os.path.abspath(os.path.expanduser(name))  # noqa: PTH100, PTH111 - links stay as they are


def model_record(name: str | None, revision: str | None, file: str = "config.json") -> dict[str, Any]:
    if name is None or os.path.isdir(name):  # noqa: PTH112
        return {"name": name and located(name), "revision": None}
    return {"name": name, "revision": hub_commit(name, revision, file) or revision}


def input_records(
    task: Task, given: Mapping[str, Any], data: Any, rows: object, start: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the `inputs` of run.json. `given` has any other models, and `start` the checksums of all weights."""
    source = task.source
    opened = {id(each.source.data): each.opened for each in rows.readers} if isinstance(rows, Feed) else {}
    records: dict[str, Any] = {
        "model": _weights_record(source) | {"checksum": start["checksum"]},
        "tokenizer": model_record(source.tokenizer_name, source.tokenizer_revision, "tokenizer_config.json"),
        "data": [_data_record(each, opened.get(id(each.data))) for each in ([] if data is None else sources_of(data))],
        "data_checksums": getattr(rows, "checksums", {}),
    }
    if source.is_loaded and source.peft_config is None and (adapter := source.adapter_config) is not None:
        records["model"]["adapter"] = adapter_settings(adapter)
    for role in ("ref_model", "teacher"):
        if isinstance(other := given[role], ModelSource):
            records[role] = _weights_record(other) | {"checksum": start[role]}
        elif other is not None:  # a server, of which only its model's name is known
            records[role] = {"name": other.name, "revision": None, "checksum": start[role]}
    if task.episodes is not None and task.episodes.toolbox.names:
        records["tools"], chat = task.episodes.toolbox.schemas, task.encode.chat
        if not chat.lists_tools:
            (message,) = chat.with_tools_as_text([{"role": "system", "content": ""}], chat.tools)
            records["tools_as_text"] = message["content"].strip()
    return records


def adapter_settings(config: Any) -> dict[str, Any]:
    return {name: sorted(value) if isinstance(value, set) else value for name, value in config.to_dict().items()}


def input_differences(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> list[str]:
    """Names the inputs whose hashes differ between two runs."""
    models = [key for key in ("model", "ref_model", "teacher") if key in theirs and key in ours]
    changed = [f"{key}'s weights" for key in models if theirs[key]["checksum"] != ours[key]["checksum"]]
    sums = ours.get("data_checksums", {})
    return changed + [
        name for name, value in theirs.get("data_checksums", {}).items() if sums.get(name, value) != value
    ]


def _weights_record(source: ModelSource) -> dict[str, Any]:
    name = source.stored_base.name or None if source.is_loaded else source.name
    return model_record(name, source.revision, "adapter_config.json" if source.is_saved_adapter else "config.json")


def _data_record(source: Source, dataset: Any) -> dict[str, Any]:
    if source.split is not None:
        fetched = re.search(r"@([0-9a-f]{40})/", str(getattr(getattr(dataset, "info", None), "download_checksums", "")))
        return {"name": str(source), "revision": fetched[1] if fetched else source.revision}
    if not source.is_named:
        return {"name": str(source)}
    hashes = {}
    for path in shards(source.data):
        with path.open("rb") as file:
            hashes[located(path)] = file_digest(file, "sha256").hexdigest()
    return {"name": located(source.data), "sha256": hashes}
