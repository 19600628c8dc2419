"""Migrates a format 1 checkpoint's place in the data. The run's next checkpoint has the current format.

Format 1 left prompts that were too long out before it shuffled, and holds only a count and a checksum of tokens.
"""

import json
from collections.abc import Iterable, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from groupwise.data.chat.messages import as_lists, is_chat
from groupwise.data.chat.template import Chat
from groupwise.data.checksums import tokens_checksum
from groupwise.data.feed import Feed, Place, Reader
from groupwise.data.rows import Row
from groupwise.errors import warn
from groupwise.rollout.offline import OfflineData
from groupwise.types import Prompt, find_column

_ROLES_READ_AS_THEY_WERE = ("system", "user", "assistant", "tool")


def migrate_place(data: Feed | OfflineData, run: Mapping[str, Any], folder: Path) -> bool:
    """Puts the data at the saved place. Returns whether it is, as far as can be told, the data of that run."""
    saved, chat = run["data"], data.encode.chat
    if isinstance(data, OfflineData):
        data.seek(saved)
        has_grown = not data.names and len(data.groups) > saved["size"]  # which no change of reading explains
        if data.position == saved or has_grown:
            return data.position == saved
        rows: Iterable[Row] = data.rows()
        changed = next((row for row in rows if _is_read_otherwise(row) or _has_a_special_token(row, chat)), None)
    else:
        checksum, rows = _replay(data, saved)
        if data.taken != saved["taken"] or (data.size is None) != (saved["size"] is None):
            return False
        if (checksum, data.size) == (saved["checksum"], saved["size"]):
            return True
        if data.size != saved["size"]:
            rows = [row for each in data.readers for row in each.one_pass()]
        logged = _logged_prompts(folder / "rollouts.jsonl", run["log_sizes"].get("rollouts.jsonl", 0))
        known = {_text_of(data.encode.content(row.label, row.cells)[1]) for row in rows} if logged else set()
        # A TSV file's joined rows are no more, and an environment's prompts never were in the data.
        if "" not in known and any(_text_of(row.cells["prompt"]) not in known for row in logged if not _has_tabs(row)):
            return False
        changed = next((row for row in (*rows, *logged) if _is_read_otherwise(row)), None)
    if changed is not None:
        same_order = data.position["size"] == saved["size"]
        warn(
            f"This release reads {changed.label} otherwise than the one that stored the run, so the run's checksum "
            "cannot show that this is the same data. It goes on from its step"
            + ("." if same_order else ", with the rows in another order, so this epoch may repeat some and miss some.")
        )
    return changed is not None


def _replay(feed: Feed, saved: Mapping[str, Any]) -> tuple[int, list[Row]]:
    """Takes the prompts that the run had. Returns their checksum, and their rows."""
    encode = feed.encode.with_special_tokens_kept()
    if feed.size is None or feed.size != saved["size"]:
        sized = [reader for reader in feed.readers if reader.size]
        long = {r: [n for n, row in enumerate(r.one_pass()) if not r.fits(encode(*row))] for r in sized}
        if (
            feed.size and feed.size - sum(map(len, long.values())) != saved["size"]
        ):  # a dropped message may have made its row fit
            long = {r: [n for n in numbers if not _is_read_otherwise(r.rows[n])] for r, numbers in long.items()}
        for reader, numbers in long.items():
            reader.place = Place(too_long=set(numbers), left_out=numbers)

    def prompt_of(reader: Reader, row: Row) -> Prompt | None:
        prompt = encode.with_images(encode(*row))
        was_kept = reader.size is not None and not prompt.pictures  # since it has a place in the order
        return prompt if was_kept or reader.fits(prompt) else None

    checksum, rows = 0, []
    for draw in feed.replay(saved["taken"], prompt_of):
        checksum = tokens_checksum([draw.prompt.token_ids], checksum)
        rows.append(draw.row)
    return checksum, rows


def _logged_prompts(file: Path, size: int) -> list[Row]:
    """Reads the prompts that the run logged up to the checkpoint. The drop-in logs none."""
    if not size or not file.is_file():
        return []
    with file.open("rb") as log:
        groups = map(json.loads, takewhile(lambda _: log.tell() <= size, log))
        return [Row(group["source"], {"prompt": group["prompt"]}) for group in groups]


def _text_of(prompt: Any) -> str:
    """Returns a prompt's text without its roles, which may have been renamed since."""
    return (
        prompt
        if isinstance(prompt, str)
        else "".join(c for each in prompt if isinstance(c := each.get("content"), str))
    )


def _has_tabs(row: Row) -> bool:
    return any(isinstance(cell, str) and "\t" in cell and "\n" in cell for cell in row.cells.values())


def _is_read_otherwise(row: Row) -> bool:
    """Returns whether the row has anything whose reading has changed, apart from special tokens."""
    cells = row.cells
    has_a_quote = ".tsv," in row.label.lower() and '"' in "".join(cells.values())
    if find_column(cells, "tools") or has_a_quote or _has_tabs(row):
        return True
    chats: Iterable[Any] = (as_lists(cell) for cell in cells.values() if is_chat(cell))
    return "<image>" in str(cells) or any(
        any(str(each.get("role")).strip().lower() not in _ROLES_READ_AS_THEY_WERE for each in chat)
        or str(chat[-1].get("content")).lstrip().startswith(("<", "["))
        for chat in chats
    )


def _has_a_special_token(row: Row, chat: Chat) -> bool:
    return chat.special.are_escaped_in(chat.special.escaped(str(row.cells)))
