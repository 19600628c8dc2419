"""`Source`: data with more to say about it than where it is."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from groupwise.checks import flag, mapping, number, optional, text
from groupwise.errors import GroupwiseError, optional_package
from groupwise.types import find_column


@dataclass(frozen=True)
class Source:
    """Pass one as data, or a list of them to mix.

    Args:
        data: a file, rows, or with `split` the id of a dataset on the Hugging Face hub.
        weight: its share of the prompts, relative to the other sources'.
        name: the hub dataset's configuration.
        streaming: reads the hub dataset as training goes.
        rename: from its column names to those that the prompt and the rewards use.
    """

    data: Any
    _: KW_ONLY
    weight: float = 1.0
    split: str | None = None
    name: str | None = None
    streaming: bool = False
    rename: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        number(above=0)("A source's weight", self.weight)
        flag("streaming", self.streaming)
        optional(mapping)("rename", self.rename)
        if optional(text)("split", self.split) is None and (self.name is not None or self.streaming):
            raise GroupwiseError("name and streaming are for a hub dataset, which also needs its split, such as train.")
        if self.split is not None and (not self.is_named or os.path.isfile(self.data)):  # noqa: PTH113
            raise GroupwiseError("split is for a hub dataset, given by its id. Remove it for a file or for rows.")

    @property
    def is_named(self) -> bool:
        return isinstance(self.data, str | os.PathLike)

    def __str__(self) -> str:
        label = str(self.data) if self.is_named else f"<{type(self.data).__name__}>"
        return label + "".join(f":{part}" for part in (self.name, self.split) if part)

    def opened(self) -> Any:
        """A file's path, or rows."""
        if self.split is None:
            return self.data
        datasets = optional_package("datasets", "datasets")
        try:
            return datasets.load_dataset(os.fspath(self.data), self.name, split=self.split, streaming=self.streaming)
        except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            raise GroupwiseError(f"Cannot load the dataset {self}: {' '.join(str(error).split())[:400]}") from error

    def original(self, column: str) -> str:
        return next((old for old, new in (self.rename or {}).items() if new == column), column)

    def renamed(self, label: str, row: Mapping[str, Any]) -> Mapping[str, Any]:
        names = {find_column(row, old): new for old, new in (self.rename or {}).items()}
        if None in names:
            raise GroupwiseError(
                f"{label} lacks a column that rename names ({', '.join(self.rename or ())}). "
                f"It has: {', '.join(map(str, row))}."
            )
        renamed = {names.get(name, name): value for name, value in row.items()}
        if len(renamed) < len(row):
            raise GroupwiseError(f"rename gives two columns of {label} one name. Rename the other one too.")
        return renamed


def sources_of(data: Any) -> list[Source]:
    if isinstance(data, list | tuple) and any(isinstance(each, Source) for each in data):
        return [each if isinstance(each, Source) else Source(each) for each in data]
    if isinstance(data, list | tuple) and data and all(_is_file(each) for each in data):
        return [Source(each) for each in data]
    return [data if isinstance(data, Source) else Source(data)]


def _is_file(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isfile(value))  # noqa: PTH113
