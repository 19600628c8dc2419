"""Finds a row's pictures in its columns and messages, and opens them."""

import os
import re
from ast import literal_eval
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from io import BytesIO
from pathlib import Path
from typing import Any

from groupwise.data.chat.messages import IMAGE_TYPES, as_lists
from groupwise.errors import GroupwiseError, optional_package, quoted
from groupwise.special_tokens import Authored
from groupwise.types import Message, find_column

PICTURE_COLUMNS = ("image", "images")
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_MAX_PIXELS = 80_000_000


def in_columns(source: str, row: Mapping[str, Any]) -> list[Any]:
    """Returns the pictures in a row's `image` or `images` column."""
    found = [_listed(row[column]) for name in PICTURE_COLUMNS if (column := find_column(row, name)) is not None]
    if len(filled := [pictures for pictures in found if pictures]) > 1:
        raise GroupwiseError(f"{source} has pictures in both 'image' and 'images'. Keep one column.")
    return filled[0] if filled else []


def in_parts(messages: Sequence[Message]) -> list[Any]:
    """Returns the picture that each image part of the messages holds, or None for a part that is only a placeholder."""
    return [_held(part) for message in messages for part in _parts(message) if part["type"] in IMAGE_TYPES]


def looks_like_one(value: Any) -> bool:
    """Returns whether a value looks like a picture. A column named `image` may instead name a container image."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value).lower().endswith(_SUFFIXES)
    return hasattr(value, "getpixel") or isinstance(value, bytes) or (isinstance(value, Mapping) and "bytes" in value)


def unseen_columns(row: Mapping[str, Any], *, by_a_vision_model: bool) -> list[str]:
    """Returns the columns that seem to hold a picture which the model would not be shown."""
    named = [column for name in PICTURE_COLUMNS if (column := find_column(row, name)) is not None]
    if by_a_vision_model and named:
        return []

    def holds_one(column: str, value: Any) -> bool:  # in a text task's other columns, a file's name is only text
        return looks_like_one(value) if by_a_vision_model or column in named else hasattr(value, "getpixel")

    cells = {
        column: cell
        for column, cell in row.items()
        if by_a_vision_model or column in named or not isinstance(cell, str)
    }
    return [column for column, cell in cells.items() if any(holds_one(column, value) for value in _listed(cell))]


def with_marks_as_parts(messages: Sequence[Message], marks: Sequence[str]) -> list[Message]:
    """Replaces each marker in the messages' text, such as <image>, with an image part."""
    pattern = re.compile("|".join(map(re.escape, marks)))

    def split(part: Mapping[str, Any]) -> list[Any]:
        if part["type"] != "text" or not pattern.search(text := part["text"]):
            return [part]
        pieces = pattern.split(text)
        if isinstance(text, Authored) and len(escaped := pattern.split(text.escaped)) == len(pieces):
            pieces = list(map(Authored, pieces, escaped))
        parts = [each for piece in pieces for each in ({"type": "image"}, {"type": "text", "text": piece})][1:]
        return [each for each in parts if each.get("text") != ""]

    def changed(message: Message) -> Message:
        parts = [each for part in _parts(message) for each in split(part)]
        return message if message["role"] == "assistant" or parts == _parts(message) else {**message, "content": parts}

    return list(map(changed, messages))


def placed(source: str, messages: Sequence[Message], listed: Sequence[Any]) -> tuple[list[Message], list[Any]]:
    """Returns the messages with an empty image part for each picture, and the pictures in that order."""
    if not (held := in_parts(messages)):
        first = next((number for number, message in enumerate(messages) if message["role"] == "user"), None)
        if first is None:
            raise GroupwiseError(f"{source} has a picture, and no user's message to show it in. Add one.")
        parts = [*({"type": "image"} for _ in listed), *_parts(messages[first])]
        return [*messages[:first], {**messages[first], "content": parts}, *messages[first + 1 :]], list(listed)
    if (places := sum(each is None for each in held)) != len(listed):
        raise GroupwiseError(
            f"{source} has {len(listed)} picture(s) in its columns, and {places} empty place(s) for one in its prompt. "
            'Write one <image> or {"type": "image"} for each, or none at all.'
        )
    waiting = iter(listed)
    bare: list[Message] = [{**each, "content": _bare(each["content"])} for each in messages]
    return bare, [next(waiting) if each is None else each for each in held]


def located(source: str, picture: Any, folder: Path) -> Any:
    """Resolves a picture to a path, bytes or a PIL image.

    A relative path is tried in `folder`, then in the working directory.
    """
    if isinstance(picture, Mapping):  # as the datasets library stores one
        picture = picture.get("bytes") or picture.get("path")
    if not isinstance(picture, str | os.PathLike):
        return picture
    name = os.fspath(picture).strip()
    if name.lower().startswith(("http://", "https://", "data:")):
        raise GroupwiseError(f"{source}: the picture {name!r:.60} is a URL, and none is fetched. Give a file or bytes.")
    paths = (base / Path(each).expanduser() for each in (name, name.replace("\\", "/")) for base in (folder, Path()))
    if (path := next(filter(os.path.isfile, paths), None)) is None:
        raise GroupwiseError(
            f"{source}: there is no picture {name!r:.200}, beside the data or in the working directory."
        )
    return path.absolute()


def check_header(source: str, picture: Any) -> None:
    """Checks a picture without decoding it. This catches most of what `opened` would refuse."""
    with _undecoded(source, picture) as image:
        if image is not picture:
            image.verify()


def opened(source: str, picture: Any) -> Any:
    """Decodes a picture to an upright RGB image, with transparent areas on white."""
    image_module, operations = (optional_package(f"PIL.{name}", "vision") for name in ("Image", "ImageOps"))
    with _undecoded(source, picture) as stored:
        image = operations.exif_transpose(stored)
    if image.mode.startswith("I;16"):  # Pillow would clip it to 8 bits
        image = image.convert("I").point(lambda value: value / 257)
    elif image.mode in ("I", "F"):
        raise GroupwiseError(f"{source}: a picture of 32-bit numbers has no set range. Scale it to 8 or 16 bits.")
    if image.has_transparency_data:
        image = image_module.alpha_composite(image_module.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _undecoded(source: str, picture: Any) -> Iterator[Any]:
    image_module = optional_package("PIL.Image", "vision")
    if not isinstance(picture, Path | bytes | image_module.Image):
        raise GroupwiseError(f"{source}: a picture must be a path, bytes or a PIL image, not {quoted(picture)}.")
    file = BytesIO(picture) if isinstance(picture, bytes) else picture
    try:
        with nullcontext(picture) if isinstance(picture, image_module.Image) else image_module.open(file) as image:
            if image.width * image.height > _MAX_PIXELS:
                raise image_module.DecompressionBombError
            yield image
    except image_module.DecompressionBombError:
        raise GroupwiseError(f"{source}: a picture may have {_MAX_PIXELS:,} pixels. Scale this one down.") from None
    except (OSError, ValueError, SyntaxError) as error:
        name = picture if isinstance(picture, Path) else "a picture"
        raise GroupwiseError(f"{source}: {name} is damaged, or in no format that Pillow reads. ({error})") from error


def _listed(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.lstrip().startswith("["):  # a list in a table's cell
        with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            cell = literal_eval(cell.strip())
    values = cell if isinstance(cell := as_lists(cell), list | tuple) else [cell]
    return [value for value in values if not _is_empty(value)]


def _is_empty(value: Any) -> bool:
    return (
        value is None or (isinstance(value, float) and value != value) or (isinstance(value, str) and not value.strip())
    )


def _parts(message: Message) -> list[Any]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _held(part: Mapping[str, Any]) -> Any:
    held = next((part[key] for key in ("image", "path", "url", "image_url") if not _is_empty(part.get(key))), None)
    return held["url"] if isinstance(held, Mapping) and "url" in held else held


def _bare(content: Any) -> Any:
    if isinstance(content, str):
        return content
    return [{"type": "image"} if part["type"] in IMAGE_TYPES else part for part in content]
