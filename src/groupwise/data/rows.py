"""Reads a source's rows, in order or by index, each with a label that says where it came from."""

import os
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple
from weakref import finalize

from pyarrow import ipc

from groupwise.data.chat.messages import as_lists
from groupwise.data.files.json_rows import unwrapped
from groupwise.data.files.reader import BLOCK_ROWS, Block, read_files
from groupwise.data.limits import check_limits
from groupwise.data.source import Source
from groupwise.errors import CannotWrite, GroupwiseError, quoted

_ROWS_WITH_PICTURES = 16  # rows read at a time, where reading may decode pictures


class Row(NamedTuple):
    """One row of data, with its origin."""

    label: str  # for messages: "train.jsonl, line 3"
    cells: Mapping[str, Any]
    folder: Path = Path()  # where its pictures are looked for


class Chunk(NamedTuple):
    """Consecutive rows. Their labels are made on demand, since making one takes as long as reading a row."""

    cells: list[Mapping[str, Any]]
    label: Callable[[int], str]
    folder: Path = Path()

    def row(self, place: int) -> Row:
        return _checked(Row(self.label(place), self.cells[place], self.folder))


def is_stream(data: Any) -> bool:
    return not isinstance(data, Sized | os.PathLike)


class Rows:
    """The rows of a source. `data` is `source.opened()`, and the `wanted` columns identify a table's header."""

    def __init__(self, source: Source, data: Any, wanted: Sequence[str] = ("prompt",), name: str = "data") -> None:
        self._source, self._name = source, str(source) if source.split else name
        self._wanted = list(dict.fromkeys(map(source.original, wanted)))
        self._data: Any = data if isinstance(data, str | os.PathLike) else _iterable(data, self._wanted)
        self._kept: _KeptBlocks | None = None

    def __iter__(self) -> Iterator[Row]:
        if is_stream(self._data):
            return (self._numbered(number, cells) for number, cells in enumerate(self._data))
        return (chunk.row(place) for chunk in self.chunks() for place in range(len(chunk.cells)))

    def chunks(self, *, keep: bool = False) -> Iterator[Chunk]:
        """Yields all rows of data that has a length, in chunks. With `keep`, they can be indexed afterwards."""
        if isinstance(self._data, str | os.PathLike):
            self._kept = _KeptBlocks() if keep else None
            for block, rows in read_files(self._data, self._wanted, self._source.encoding):
                if self._kept is not None:
                    self._kept.add(block)
                yield self._chunk(rows, block.label, block.path.parent)
            return
        if keep and not _is_indexed(self._data):
            self._data = list(self._data)
        before = 0
        for rows in _listed(self._data):
            yield self._chunk(rows, partial(self._label, before))
            before += len(rows)

    def __getitem__(self, number: int) -> Row:
        if self._kept is None:
            return self._numbered(number, _row_of(self._data, number))
        label, cells, folder = self._kept.row(number)
        return _checked(Row(label, self._chunk([cells], lambda _: label).cells[0], folder))

    def _numbered(self, number: int, cells: Any) -> Row:
        return self._chunk([cells], partial(self._label, number)).row(0)

    def _label(self, before: int, place: int) -> str:
        return f"{self._name}, row {before + place + 1}"

    def _chunk(self, rows: list[Any], label: Callable[[int], str], folder: Path = Path()) -> Chunk:
        for kind in set(map(type, rows)):
            if not issubclass(kind, Mapping):
                where = label(next(place for place, row in enumerate(rows) if not isinstance(row, Mapping)))
                raise GroupwiseError(f'{where} is a {kind.__name__}. A row looks like {{"prompt": "..."}}.')
        return Chunk(self._source.renamed(rows, label) if self._source.rename else rows, label, folder)


class _KeptBlocks:
    """A copy of a source's Arrow blocks in a temporary file.

    The rows then take no memory, and editing the data file cannot change a run in progress.
    """

    def __init__(self) -> None:
        with _explained():
            self._file = TemporaryFile(prefix="groupwise-rows-")  # noqa: SIM115 - it is closed with this object
        finalize(self, self._file.close)
        self._blocks: list[tuple[Block, int, int]] = []  # (block without its rows, offset, size in bytes)
        self._firsts = [0]

    def add(self, block: Block) -> None:
        start = self._file.tell()
        with _explained():
            with ipc.new_stream(self._file, block.batch.schema) as writer:
                writer.write_batch(block.batch)
            self._file.flush()
        outline = replace(block, numbers=array("q", block.numbers), batch=None)
        self._blocks.append((outline, start, self._file.tell() - start))
        self._firsts.append(self._firsts[-1] + len(block.numbers))

    def row(self, number: int) -> Row:
        which = bisect_right(self._firsts, number) - 1
        (outline, start, size), place = self._blocks[which], number - self._firsts[which]
        self._file.seek(start)
        block = replace(outline, batch=ipc.open_stream(self._file.read(size)).read_next_batch())
        return Row(block.label(place), block.row(place), block.path.parent)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotWrite(f"Cannot copy the data to a temporary file: {error}. Make room, or set TMPDIR.") from error


def _checked(row: Row) -> Row:
    check_limits(row.label, row.cells)
    return row


def _iterable(data: Any, wanted: Sequence[str]) -> Any:
    if isinstance(data, Mapping):
        if (rows := unwrapped(data, wanted)) is None:
            raise GroupwiseError(
                f"data must be rows, not a mapping with the keys {quoted(list(data))}. "
                "Pass one split of a DatasetDict, or a list of dicts."
            )
        return rows
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise GroupwiseError(f"data must be a path, a dataset or an iterable of dicts, not {type(data).__name__}.")
    return data


def _is_indexed(data: Any) -> bool:
    """Returns whether rows can be fetched by index. An `IterableDataset` may have a length and still refuse one."""
    return hasattr(data, "__getitem__") and not any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)


def _listed(data: Any) -> Iterator[list[Any]]:
    if hasattr(data, "iloc"):
        return (_records(data.iloc[start : start + BLOCK_ROWS]) for start in range(0, len(data), BLOCK_ROWS))
    if hasattr(data, "__getitems__"):  # a Dataset, which gives one row no faster than a hundred
        size = _ROWS_WITH_PICTURES if "Image" in repr(getattr(data, "features", "")) else BLOCK_ROWS
        return (data.__getitems__(range(start, min(start + size, len(data)))) for start in range(0, len(data), size))
    rows = iter(data) if isinstance(data, Iterable) else map(data.__getitem__, range(len(data)))
    return iter(lambda: list(islice(rows, BLOCK_ROWS if isinstance(data, Sequence) else _ROWS_WITH_PICTURES)), [])


def _row_of(data: Any, number: int) -> Any:
    return _records(data.iloc[number : number + 1])[0] if hasattr(data, "iloc") else data[number]


def _records(frame: Any) -> list[dict[str, Any]]:
    """Returns a DataFrame's rows as dicts, with lists where read_parquet has made object arrays."""
    columns = [frame.iloc[:, place] for place in range(frame.shape[1])]
    cells = [
        list(map(as_lists, each.tolist())) if each.dtype == object else each.to_numpy(object).tolist()
        for each in columns
    ]
    return [dict(zip(frame.columns, values, strict=True)) for values in zip(*cells, strict=True)]
