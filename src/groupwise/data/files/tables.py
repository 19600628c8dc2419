"""Reads CSV, TSV and Excel tables. Every cell stays the text that was written, so "007" never becomes 7."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from groupwise.data.limits import MAX_CHARACTERS, too_large
from groupwise.errors import GroupwiseError, optional_package, quoted
from groupwise.types import find_column

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is part of the text
_TITLE_LINES = 50
_RECORDS_AT_A_TIME = 16
_MAX_WORKBOOK_BYTES = 500_000_000  # unzipped
_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")

Cells = tuple[int, list[str]]  # with the line on which they start
Record = tuple[int, dict[str, str]]


def read_table(name: str, lines: Iterator[str], wanted: Sequence[str], *, is_tsv: bool = False) -> Iterator[Record]:
    """Reads a CSV or TSV table.

    The header is the first line that names the `wanted` columns, and sets the separator.
    """
    above, header, dialect = _header(name, lines, wanted)
    has_tabs = dialect["delimiter"] == "\t" or (is_tsv and len(header) == 1)
    records = _records(name, lines, above, dialect, tabs=len(header) - 1 if has_tabs else None)
    return _rows(f"{name}, line", header, records, wanted, dialect["delimiter"])


def read_lines(name: str, lines: Iterator[str], wanted: Sequence[str]) -> Iterator[Record]:
    """Reads a text file as one prompt per line, or as a TSV table if it has a header, as spreadsheets export."""
    start, column = list(islice(lines, _TITLE_LINES)), next(iter(wanted), "prompt")
    lines = chain(start, lines)
    if any(_is_header(_stripped(line.split("\t")), wanted or [column]) for line in start):
        return read_table(name, lines, wanted or [column], is_tsv=True)
    return ((number, {column: line.rstrip("\n")}) for number, line in enumerate(lines, start=1) if line.strip())


def read_workbook(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    """Reads the one sheet of an Excel workbook whose header has the `wanted` columns."""
    openpyxl = optional_package("openpyxl", "xlsx")
    try:
        with ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > _MAX_WORKBOOK_BYTES:
                raise GroupwiseError(f"{path} unzips to over {_MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV.")
        with path.open("rb") as file:
            values, formulas = (openpyxl.load_workbook(file, read_only=True, data_only=each) for each in (True, False))
            yield from _sheet_with(path, values, formulas, wanted)
    except GroupwiseError:
        raise
    except (BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise GroupwiseError(f"{path} is not a whole Excel workbook. Save it again, without a password.") from error


def _rows(
    unit: str, header: list[str], records: Iterable[Cells], wanted: Sequence[str], separator: str
) -> Iterator[Record]:
    if repeated := [column for column in header if column and header.count(column) > 1]:
        raise GroupwiseError(f"{unit.rpartition(',')[0]} has two columns named {quoted(repeated[0])}. Rename one.")
    while not header[-1]:
        header.pop()
    width, prompts = len(header), [find_column(dict.fromkeys(header), column) or column for column in wanted]
    for line, cells in records:
        first = cells[0].strip() if cells else ""
        if not (first or "".join(cells).strip()) or (first == header[0] and _stripped(cells[:width]) == header):
            continue
        if len(cells) < width:
            raise GroupwiseError(
                f"{unit} {line} has {len(cells)} of the header's {width} cells. Add what is missing, or {separator!r} "
                "for each empty cell. Put double quotes around text that has a line break."
            )
        if len(cells) > width and "".join(cells[width:]).strip():
            fix = f"Put double quotes around text that holds {separator!r}" if separator else "Name each column"
            raise GroupwiseError(f"{unit} {line} has more cells than the header's {width}. {fix}.")
        row = dict(zip(header, cells))  # noqa: B905 - the keyword makes a million rows take a second longer
        row.pop("", None)  # the index that pandas writes
        for column in prompts:
            if _CHAT.match(row[column]):
                raise GroupwiseError(f"{unit} {line} holds a chat as text. Save chats as JSON Lines or Parquet.")
        yield line, row


def _stripped(cells: Iterable[str]) -> list[str]:
    return [cell.strip() for cell in cells]


def _is_header(names: list[str], wanted: Sequence[str]) -> bool:
    return any(names) and all(find_column(dict.fromkeys(names), column) for column in wanted)


def _no_header(name: str, wanted: Sequence[str], first: str) -> GroupwiseError:
    if not first:
        return GroupwiseError(f"{name} is empty.")
    return GroupwiseError(
        f"{name} has no header line with {' and '.join(map(quoted, wanted))}. It starts with {quoted(first)}. "
        "Add a header, or set prompt_column to the column that holds the prompt."
    )


def _header(name: str, lines: Iterator[str], wanted: Sequence[str]) -> tuple[int, list[str], dict]:
    """Finds the header, and returns its line number, its column names and the `csv` dialect of the lines after it."""
    first = ""
    for number, line in enumerate(islice(lines, _TITLE_LINES), start=1):
        first = first or line.strip()
        for separator in [each for each in _SEPARATORS if each in line] or [_NO_SEPARATOR]:
            names = _stripped(next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), []))
            if _is_header(names, wanted):
                # A space after each of the header's separators is treated as formatting, not as text.
                spaced = line.count(separator) == line.count(separator + " ") > 0
                return number, names, {"delimiter": separator, "skipinitialspace": spaced}
    raise _no_header(name, wanted, first)


def _records(name: str, lines: Iterator[str], above: int, dialect: dict, tabs: int | None) -> Iterator[Cells]:
    """Yields each record's cells with its line number.

    `tabs` is the number of tabs per row of a TSV file. Those are often unquoted, so a stray quote can join two rows.
    """
    reader, start = csv.reader(lines, strict=True, **dialect), above + 1
    while True:
        records = []
        usual_limit = csv.field_size_limit(MAX_CHARACTERS)  # the default limit is shorter than a long prompt
        try:
            for cells in islice(reader, _RECORDS_AT_A_TIME):
                records.append((start, cells))
                if (end := above + reader.line_num) > start and tabs is not None:
                    _refuse_joined_rows(name, start, cells, tabs)
                start = end + 1
        except csv.Error as error:
            if "limit" in str(error):
                raise too_large(f"{name}, line {start}, or a quote that opens there and is never closed,") from error
            raise GroupwiseError(
                f"{name}, line {start} has a quote that does not enclose a whole cell ({error}). Put the cell in "
                "double quotes, and write each quote inside it twice."
            ) from error
        finally:
            csv.field_size_limit(usual_limit)
        if not records:
            return
        yield from records


def _refuse_joined_rows(name: str, start: int, cells: list[str], tabs: int) -> None:
    lines = "\t".join(cells).split("\n")
    if lines[0].count("\t") == lines[-1].count("\t") == tabs:
        raise GroupwiseError(
            f"{name}, line {start} has a quote that closes on line {start + len(lines) - 1}, and both lines look like "
            "whole rows. If they are, put each such cell in double quotes, and write each quote inside it twice. If "
            "they are one row, save the table as CSV or JSON Lines."
        )


def _sheet_with(path: Path, values: Any, formulas: Any, wanted: Sequence[str]) -> Iterator[Record]:
    found, first = {}, ""
    for sheet in values.worksheets:
        records = _cells(path, sheet, formulas[sheet.title])
        for _, cells in islice(records, _TITLE_LINES):
            first = first or ", ".join(filter(None, cells))
            if _is_header(header := _stripped(cells), wanted):
                found[sheet.title] = header, records
                break
    if not found:
        raise _no_header(str(path), wanted, first)
    if len(found) > 1:
        raise GroupwiseError(f"{path} has prompts on the sheets {quoted(list(found))}. Save the one you mean alone.")
    ((header, records),) = found.values()
    whole = ((number, cells + [""] * (len(header) - len(cells))) for number, cells in records)
    return _rows(f"{path}, row", header, whole, wanted, "")


def _cells(path: Path, values: Any, formulas: Any) -> Iterator[Cells]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs state too few rows
    for number, (cells, written) in enumerate(zip(values.rows, formulas.values, strict=True), start=1):
        for cell, formula in zip(cells, written, strict=True):
            if cell.value is None and formula is not None and cell.data_type != "str":
                raise GroupwiseError(
                    f"{path}, cell {cell.coordinate} has the formula {quoted(formula)} and no result. Open the "
                    "workbook in a spreadsheet program, and save it."
                )
        yield number, list(map(_shown, cells))


def _shown(cell: Any) -> str:
    """Returns an Excel cell as the text that a CSV export would hold, with all of a number's digits."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if cell.number_format.endswith("%"):
            return f"{value * 100:.15g}%"
        digits = str(value) if isinstance(value, int) else f"{value:.15g}"
        return digits.zfill(len(cell.number_format)) if set(cell.number_format) == {"0"} else digits
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else re.sub(r"_x000D_\n?", "\n", str(value))  # Excel's carriage return
