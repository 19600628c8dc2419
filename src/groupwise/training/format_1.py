"""Migrates a format 1 checkpoint's place in the data. The run's next checkpoint has the current format.

Format 1 left prompts that were too long out before it shuffled, and holds only a count and a checksum of tokens.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from groupwise.data.chat import Chat
from groupwise.data.checksums import tokens_checksum
from groupwise.data.feed import Feed, Place, Reader
from groupwise.data.messages import as_lists, is_chat
from groupwise.data.rows import Row
from groupwise.errors import warn
from groupwise.training.stored import StoredBatches
from groupwise.types import Prompt, find_column

_ROLES_READ_AS_THEY_WERE = ("system", "user", "assistant", "tool")


def migrate_place(data: Feed | StoredBatches, saved: Mapping[str, Any]) -> bool:
    """Puts the data at the saved place. Returns whether it is, as far as can be told, the data of that run."""
    chat = data.encode.chat
    if isinstance(data, StoredBatches):
        data.seek(saved)
        if data.position == saved:
            return True
        changed = next((row for row in data.rows() if _is_read_otherwise(row) or _has_a_special_token(row, chat)), None)
    else:
        checksum, changed = _replay(data, saved)
        if data.taken != saved["taken"] or (data.size is None) != (saved["size"] is None):
            return False
        if (checksum, data.size) == (saved["checksum"], saved["size"]):
            return True
        if data.size != saved["size"]:
            changed = next((row for each in data.readers for row in each.one_pass() if _is_read_otherwise(row)), None)
    if changed is not None:
        same_order = data.position["size"] == saved["size"]
        warn(
            f"This release reads {changed.label} otherwise than the one that stored the run, so the run's checksum "
            "cannot show that this is the same data. It goes on from its step"
            + ("." if same_order else ", with the rows in another order, so this epoch may repeat some and miss some.")
        )
    return changed is not None


def _replay(feed: Feed, saved: Mapping[str, Any]) -> tuple[int, Row | None]:
    """Takes the prompts that the run had. Returns their checksum, and the first whose tokens may have changed."""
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
        prompt = encode.seen(encode(*row))
        was_kept = reader.size is not None and not prompt.pictures  # since it has a place in the order
        return prompt if was_kept or reader.fits(prompt) else None

    checksum, changed = 0, None
    for draw in feed.replay(saved["taken"], prompt_of):
        checksum = tokens_checksum([draw.prompt.token_ids], checksum)
        changed = changed or (draw.row if _is_read_otherwise(draw.row) else None)
    return checksum, changed


def _is_read_otherwise(row: Row) -> bool:
    """Whether it has anything whose reading has changed, apart from special tokens."""
    cells = row.cells
    if find_column(cells, "tools") or (".tsv," in row.label.lower() and '"' in "".join(cells.values())):
        return True
    chats: Iterable[Any] = (as_lists(cell) for cell in cells.values() if is_chat(cell))
    return "<image>" in str(cells) or any(
        any(str(each.get("role")).strip().lower() not in _ROLES_READ_AS_THEY_WERE for each in chat)
        or str(chat[-1].get("content")).lstrip().startswith(("<", "["))
        for chat in chats
    )


def _has_a_special_token(row: Row, chat: Chat) -> bool:
    return chat.special.are_escaped_in(chat.special.escaped(str(row.cells)))
