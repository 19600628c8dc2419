"""Finds the files that a path names: one file, the shards in a folder, or those that match a pattern."""

import os
import re
from glob import glob
from pathlib import Path

from groupwise.errors import GroupwiseError, quoted

TEXT_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
FORMATS = (*TEXT_FORMATS, ".xlsx", ".parquet", ".arrow")

_NOT_DATA = re.compile(r"[._~].*|(?:readme|license)\b.*|dataset_(?:infos?|dict)\.json|state\.json|cache-.*\.arrow")
_SPLIT = re.compile(
    r"(?<![a-z])(train|test|val|dev|eval|h[eo]ld[-_]?out)(?:ing|id|idation|uation)?(?:set|data)?(?![a-z])"
)
_COMPRESSED = (".zst", ".bz2", ".xz", ".zip", ".lz4")  # listed as shards, so they are refused and not skipped


def format_of(path: Path) -> str:
    """Returns a file's extension in lower case, ignoring a final .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_pattern(name: str | os.PathLike[str]) -> bool:
    return re.search(r"[*?[]", os.fspath(name)) is not None


def matches(pattern: str | os.PathLike[str]) -> list[Path]:
    names = glob(os.path.expanduser(pattern), recursive=True)  # noqa: PTH111, PTH207 - pathlib takes no whole pattern
    return [Path(name) for name in names if os.path.isfile(name)]  # noqa: PTH113


def shards(name: str | os.PathLike[str]) -> list[Path]:
    """Returns the files that a path, folder or glob names, in natural order: part-2 comes before part-10."""
    path = Path(name).expanduser()
    if os.path.isfile(path):  # noqa: PTH113 - a name may be too long
        files = [path]
    elif os.path.isdir(path):  # noqa: PTH112
        files = _in_folder(path)
    elif not (files := matches(path) if is_pattern(path) else []):
        is_an_id = not path.suffix and not is_pattern(path)
        hint = " For a hub dataset, give its split too, as in Source(id, split='train')." * is_an_id
        raise GroupwiseError(f"There is no data file {quoted(str(path))}.{hint}")
    for file in files:
        if format_of(file) not in (TEXT_FORMATS if file.suffix.lower() == ".gz" else FORMATS):
            raise GroupwiseError(
                f"Cannot read {file}: data files must be .jsonl, .json, .csv, .tsv or .txt, which may end in .gz, or "
                ".xlsx, .parquet or .arrow. From Python, pass any other data as rows."
            )
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))


def _in_folder(folder: Path) -> list[Path]:
    if (folder / "run.json").exists():
        raise GroupwiseError(f"{folder} is a run's folder. Name a file in it, such as rollouts.jsonl.")
    files = (file for file in folder.rglob("*") if format_of(file) in (*FORMATS, *_COMPRESSED) and file.is_file())
    names = [file.relative_to(folder) for file in files]
    names = [name for name in names if not any(_NOT_DATA.fullmatch(part.lower()) for part in name.parts)]
    if not names:
        raise GroupwiseError(f"The folder {folder} holds no data file: none ends in {', '.join(FORMATS)}.")
    splits = {split for name in names for split in _SPLIT.findall(str(name).lower()) or ["train"]}
    for kinds, what in ((splits, "splits"), (set(map(format_of, names)), "formats")):
        if len(kinds) > 1:
            raise GroupwiseError(
                f"The folder {folder} holds several {what}: {', '.join(sorted(kinds))}. Name the files that you mean "
                f"by a pattern, such as {folder / '**' / 'train*'}{format_of(min(names))}."
            )
    return [folder / name for name in names]
