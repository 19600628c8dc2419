"""Reads CSV and TSV. Every cell stays the text that was written, so "007" never becomes 7."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from groupwise.errors import GroupwiseError
from groupwise.types import find_column

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is part of the text
_TITLE_LINES = 50
_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def read_table(name: str, text: str, wanted: Sequence[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """The header is the first line that names the `wanted` columns. That also tells the separator."""
    lines = io.StringIO(text, newline="")
    above, header, dialect = _header(name, lines, wanted)
    if repeated := [column for column in header if column and header.count(column) > 1]:
        raise GroupwiseError(f"{name} has two columns named {repeated[0]!r}. Rename one.")
    while not header[-1]:
        header.pop()

    for line, cells in _records(name, lines, above, dialect):
        source = f"{name}, line {line}"
        if not any(cell.strip() for cell in cells) or [cell.strip() for cell in cells[: len(header)]] == header:
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise GroupwiseError(
                f"{source} has more cells than the header's {len(header)}. Put double quotes around text that holds "
                f"{dialect['delimiter']!r}."
            )
        cells += [""] * (len(header) - len(cells))
        # A column without a name is the index that pandas writes.
        row = {column: cell for column, cell in zip(header, cells, strict=False) if column}
        if any(_CHAT.match(row[find_column(row, column) or column]) for column in wanted):
            raise GroupwiseError(f"{source} holds a chat as text. Save chats as JSON Lines or Parquet.")
        yield source, row


def _header(name: str, lines: io.StringIO, wanted: Sequence[str]) -> tuple[int, list[str], dict]:
    """Its line number, its names, and how to split the lines after it."""
    first = ""
    for number, line in enumerate(islice(lines, _TITLE_LINES), start=1):
        first = first or line.strip()
        for separator in [each for each in _SEPARATORS if each in line] or [_NO_SEPARATOR]:
            names = [
                cell.strip()
                for cell in next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            ]
            if all(find_column(dict.fromkeys(names), column) for column in wanted):
                # A space after each of the header's separators is taken for a habit, and not for text.
                spaced = line.count(separator) == line.count(separator + " ") > 0
                return number, names, {"delimiter": separator, "skipinitialspace": spaced}
    if not first:
        raise GroupwiseError(f"{name} is empty.")
    raise GroupwiseError(
        f"{name} has no header line with {' and '.join(map(repr, wanted))}. It starts with {first!r:.100}. "
        "Add a header, or set prompt_column to the column that holds the prompt."
    )


def _records(name: str, lines: io.StringIO, above: int, dialect: dict) -> list[tuple[int, list[str]]]:
    """Each with the line on which it starts."""
    reader, records, start = csv.reader(lines, strict=True, **dialect), [], above + 1
    usual_limit = csv.field_size_limit(2**31 - 1)  # the process's own is shorter than a long prompt
    try:
        for cells in reader:
            records.append((start, cells))
            start = above + reader.line_num + 1
    except csv.Error as error:
        raise GroupwiseError(
            f"{name}, line {start} has a quote that does not enclose a whole cell ({error}). Put the cell in double "
            "quotes, and write each quote inside it twice."
        ) from error
    finally:
        csv.field_size_limit(usual_limit)
    return records
