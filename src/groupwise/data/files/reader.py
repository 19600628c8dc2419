"""Reads data files a block of rows at a time, so that a file of any size takes little memory."""

import codecs
import gzip
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from io import StringIO
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import pyarrow
from pyarrow import ipc, parquet

from groupwise.data.files.json_rows import read_json
from groupwise.data.files.shards import TEXT_FORMATS, format_of, shards
from groupwise.data.files.tables import read_lines, read_table, read_workbook
from groupwise.data.limits import MAX_CHARACTERS, too_large
from groupwise.errors import GroupwiseError

BLOCK_ROWS = 2048
_BLOCK_BYTES = 1 << 23
_TEXT_AT_A_TIME = 1 << 16


@dataclass(frozen=True)
class Block:
    """Consecutive rows of one file, as an Arrow record batch."""

    path: Path
    numbers: Sequence[int]  # each row's line number, or minus its row number
    batch: pyarrow.RecordBatch
    is_json: bool = False  # its one column has each row's JSON text, whose values no schema can change

    def label(self, place: int) -> str:
        number = self.numbers[place]
        return f"{self.path}, {'row' if number < 0 else 'line'} {abs(number)}"

    def row(self, place: int) -> Any:
        return json.loads(self.batch[0][place].as_py()) if self.is_json else self.batch.slice(place, 1).to_pylist()[0]


def read_files(
    name: str | os.PathLike[str], wanted: Sequence[str], encoding: str | None
) -> Iterator[tuple[Block, list]]:
    """Yields each block of the named files, with its rows as dicts. `wanted` columns identify a table's header."""
    for path in shards(name):
        kind = format_of(path)
        if encoding is not None and kind not in TEXT_FORMATS:
            raise GroupwiseError(f"encoding has no effect on {path}, which is not a text file. Remove it.")
        try:
            if kind == ".xlsx":
                yield from _of_cells(path, ((-number, row) for number, row in read_workbook(path, wanted)))
            else:
                yield from _of_text(path, wanted, encoding) if kind in TEXT_FORMATS else _of_arrow(path)
        except PermissionError as error:
            raise GroupwiseError(f"Cannot read {path}: {error.strerror}. Close it elsewhere, or allow it.") from error


def _of_text(path: Path, wanted: Sequence[str], encoding: str | None) -> Iterator[tuple[Block, list]]:
    kind, codec = format_of(path), codecs.lookup(encoding or "utf-8").name
    opened: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opened(path, "rt", encoding="utf-8-sig" if codec == "utf-8" else codec) as file:
            if kind in (".csv", ".tsv"):
                yield from _of_cells(path, read_table(str(path), _lines(path, file), wanted, is_tsv=kind == ".tsv"))
            elif kind == ".txt":
                yield from _of_cells(path, read_lines(str(path), _lines(path, file), wanted))
            else:
                for numbers, rows, texts in _in_blocks(read_json(str(path), file, wanted)):
                    batch = pyarrow.record_batch([pyarrow.array(texts, pyarrow.string())], ["json"])
                    yield Block(path, numbers, batch, is_json=True), list(rows)
    except UnicodeError as error:
        raise GroupwiseError(
            f"{path} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or give its encoding, as in "
            "Source(file, encoding=NAME), or in a recipe data: {data: FILE, encoding: NAME}. Windows often saves "
            "cp1252 or utf-16."
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise GroupwiseError(f"{path} is not a whole gzip file. Fetch or save it again. ({error})") from error


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    def blocks() -> Iterator[list[str]]:
        count = 0
        while text := file.read(_TEXT_AT_A_TIME):
            lines = StringIO(text + file.readline(MAX_CHARACTERS + 1), newline="\n").readlines()
            count += len(lines)
            if len(lines[-1]) > MAX_CHARACTERS:
                raise too_large(f"{path}, line {count}")
            yield lines

    return chain.from_iterable(blocks())


def _of_cells(path: Path, records: Iterable[tuple[int, dict[str, str]]]) -> Iterator[tuple[Block, list]]:
    for numbers, rows, _ in _in_blocks((number, row, "".join(row.values())) for number, row in records):
        schema = pyarrow.schema([(name, pyarrow.string()) for name in rows[0]])
        yield Block(path, numbers, pyarrow.RecordBatch.from_pylist(rows, schema)), list(rows)


def _in_blocks(records: Iterable[tuple[int, Any, str]]) -> Iterator[Iterable[Sequence]]:
    """Groups records into blocks, and yields each block as (numbers, rows, texts)."""
    block, size = [], 0
    for record in records:
        block.append(record)
        size += len(record[2])
        if len(block) == BLOCK_ROWS or size > _BLOCK_BYTES:
            yield zip(*block, strict=True)
            block, size = [], 0
    if block:
        yield zip(*block, strict=True)


def _of_arrow(path: Path) -> Iterator[tuple[Block, list]]:
    is_parquet, before = format_of(path) == ".parquet", 0
    try:
        for batch in _parquet_batches(path) if is_parquet else _ipc_batches(path):
            yield Block(path, range(-before - 1, -before - len(batch) - 1, -1), batch), batch.to_pylist()
            before += len(batch)
    except (pyarrow.ArrowException, OSError) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise GroupwiseError(f"{path} is not a whole {kind} file. Fetch or save it again. ({error})") from error


def _parquet_batches(path: Path) -> Iterator[pyarrow.RecordBatch]:
    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            rows = min(max(_BLOCK_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), BLOCK_ROWS)
            yield from file.iter_batches(rows, [number], use_threads=False)


def _ipc_batches(path: Path) -> Iterator[pyarrow.RecordBatch]:
    """Yields the batches of an Arrow IPC stream, as the datasets library saves, or of an IPC file."""
    with pyarrow.OSFile(str(path)) as file:
        is_a_file = file.read(6) == b"ARROW1"
        file.seek(8 * is_a_file)
        for batch in ipc.open_stream(file):
            yield from (batch.slice(start, BLOCK_ROWS) for start in range(0, len(batch), BLOCK_ROWS))
