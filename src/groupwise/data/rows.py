"""Reads rows from a file, a dataset or any iterable, each with a label that says where it came from."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

from groupwise.data.source import Source
from groupwise.data.tables import read_table
from groupwise.errors import GroupwiseError

LabelledRow = tuple[str, Mapping[str, Any]]

_MAX_CHARACTERS = 20_000_000


def is_stream(data: Any) -> bool:
    return not isinstance(data, Sized | os.PathLike)


def source_rows(source: Source, data: Any, prompt_columns: Sequence[str], name: str = "data") -> Iterator[LabelledRow]:
    """`data` is the source, opened."""
    name = str(source) if source.split else name
    for label, row in read_rows(data, [source.original(column) for column in prompt_columns], name):
        yield label, source.renamed(label, row) if source.rename else row


def read_rows(data: Any, prompt_columns: Sequence[str] = ("prompt",), name: str = "data") -> Iterator[LabelledRow]:
    """A table's header is found by `prompt_columns`."""
    rows: Iterable[tuple[str, Any]]
    if isinstance(data, str | os.PathLike):
        rows = _read_file(Path(data).expanduser(), prompt_columns)
    elif isinstance(data, Mapping):
        raise GroupwiseError(
            f"data must be rows, not a mapping with the keys {', '.join(map(str, data))}. "
            "Pass one split of a DatasetDict, or a list of dicts."
        )
    elif hasattr(data, "iloc"):  # a DataFrame iterates over its columns' names
        rows = _numbered(name, data.to_dict("records"))
    elif isinstance(data, Iterable) or hasattr(data, "__getitem__"):
        rows = _numbered(name, data)
    else:
        raise GroupwiseError(f"data must be a path, a dataset or an iterable of dicts, not {type(data).__name__}.")
    for source, row in rows:
        if not isinstance(row, Mapping):
            raise GroupwiseError(f'{source} is a {type(row).__name__}. A row looks like {{"prompt": "..."}}.')
        if (size := sum(len(value) for value in row.values() if isinstance(value, str))) > _MAX_CHARACTERS:
            raise GroupwiseError(
                f"{source} has {size:,} characters, and the limit is {_MAX_CHARACTERS:,} a row. Keep large values in "
                "files of their own, and their paths in the row."
            )
        yield source, row


def _numbered(name: str, rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, start=1))


def _read_file(path: Path, prompt_columns: Sequence[str]) -> Iterable[tuple[str, Any]]:
    if path.is_dir():
        raise GroupwiseError(f"{path} is a folder. Name a file in it, such as a run's rollouts.jsonl, or pass rows.")
    if not path.is_file():
        hint = "" if path.suffix else " For a hub dataset, give its split too, as in Source(id, split='train')."
        raise GroupwiseError(f"There is no data file {str(path)!r}.{hint}")
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _numbered(str(path), _read_parquet(path))
    if suffix not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv"):
        raise GroupwiseError(
            f"Cannot read {path}: data files must be .jsonl, .json, .csv, .tsv or .parquet. "
            "From Python, pass any other data as rows."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise GroupwiseError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    return read_table(str(path), text, prompt_columns) if suffix in (".csv", ".tsv") else _read_json(path, text)


def _read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path) as file:
            for batch in file.iter_batches():
                yield from batch.to_pylist()
    except (ArrowException, OSError) as error:
        raise GroupwiseError(f"{path} is not a whole Parquet file. Fetch or save it again. ({error})") from error


def _read_json(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    # Either ending is used for either layout, so the content decides.
    decoder, position, line, counted = json.JSONDecoder(), 0, 1, 0
    while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise GroupwiseError(
                f"{path}, line {error.lineno} is not valid JSON: {error.msg} (column {error.colno})."
            ) from error
        yield from _numbered(str(path), value) if isinstance(value, list) else [(f"{path}, line {line}", value)]
