"""Iterates over a dataset's rows in TRL's order, and encodes them as prompts."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch

from groupwise.data import pictures
from groupwise.data.prompts import PromptEncoder
from groupwise.errors import GroupwiseError, unknown_name, warn
from groupwise.types import Prompt

_NO_PROMPT = [{"role": "user", "content": ""}]
_USED_COLUMNS = ("prompt", *pictures.PICTURE_COLUMNS)


class Row(dict[str, Any]):
    """A row labelled with its index in the dataset, which is not its position in the stream that the loop reads."""

    def __init__(self, label: str, columns: Any, args: Any) -> None:
        if not isinstance(columns, Mapping):
            raise GroupwiseError(f'{label} is a {type(columns).__name__}. A row looks like {{"prompt": "..."}}.')
        super().__init__({k: v for k, v in columns.items() if k in _USED_COLUMNS or not args.remove_unused_columns})
        self.label = label


def checked_dataset(name: str, dataset: Any) -> Any:
    if isinstance(dataset, str | Mapping) or not (isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__")):
        raise GroupwiseError(f"{name} must be one split of a dataset, or a list of rows, not {dataset!r:.60}.")
    return dataset


class TrainingRows:
    """The training rows in TRL's order. Each iteration is the next epoch, less rows that do not fill a generation."""

    def __init__(self, dataset: Any, args: Any, per_generation: int) -> None:
        if not isinstance(dataset, Sized) and args.shuffle_dataset and hasattr(dataset, "shuffle"):
            dataset = dataset.shuffle(seed=args.seed)
        self._dataset, self._args, self._per_generation = dataset, args, per_generation
        self._generator, self._epochs = torch.Generator().manual_seed(args.seed), count()

    def __iter__(self) -> Iterator[Row]:
        numbered = self._epoch(self._dataset)
        while len(rows := list(islice(numbered, self._per_generation))) == self._per_generation:
            yield from (Row(f"train_dataset[{place}]", row, self._args) for place, row in rows)

    def _epoch(self, dataset: Any) -> Iterator[tuple[int, Any]]:
        if not hasattr(dataset, "__len__"):
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(next(self._epochs))
            return enumerate(dataset)
        size, shuffled = len(dataset), self._args.shuffle_dataset
        order = torch.randperm(size, generator=self._generator).tolist() if shuffled else range(size)
        return ((place, dataset[place]) for place in order)


@dataclass(frozen=True)
class HeldOutRows:
    """An evaluation dataset's rows, in order."""

    dataset: Any
    args: Any

    def __iter__(self) -> Iterator[Row]:
        return (Row(f"eval_dataset[{place}]", row, self.args) for place, row in enumerate(self.dataset))


class Encoder:
    """The drop-in's prompt encoder. It holds a `PromptEncoder` per environment, since each lists its own tools."""

    def __init__(self, encoders: Mapping[str | None, PromptEncoder], *, optional: bool, unread: bool) -> None:
        """Takes the encoders by environment name.

        With `optional`, an environment writes the prompt. With `unread`, a `rollout_func` makes its tokens.
        """
        self._encoders, self._optional, self._unread = encoders, optional, unread
        self._has_warned = False
        self._any = next(iter(encoders.values()))
        self._plain = replace(self._any, chat_template_kwargs=None)  # TRL passes over them for plain text

    def __getattr__(self, name: str) -> Any:
        return getattr(self._any, name)

    def __call__(self, source: str, row: Mapping[str, Any], folder: Path = Path()) -> Prompt:
        source = getattr(row, "label", source)
        if "prompt" not in row and not self._optional:
            raise GroupwiseError(f"{source} has no column 'prompt'. It has: {', '.join(row) or 'none'}. Rename one.")
        row = {"prompt": _NO_PROMPT, **row}
        if self._unread:
            if self._any.image_encoder and pictures.in_columns(source, row):
                raise GroupwiseError(f"{source} has a picture, which rollout_func cannot hand on. Remove one of them.")
            self._any.refuse_unseen_pictures(source, row)
            return Prompt(source, row.pop("prompt"), (), row)
        encode = self._encoders[self.environment_of(source, row)]
        if row.get("tools") is not None and not encode.tools and not self._has_warned:
            self._has_warned = True
            warn(f"As in TRL, the column 'tools' of {source} is not shown to the model. groupwise.Trainer shows it.")
        return (self._plain if encode.is_plain(row["prompt"]) else encode)(source, row, folder)

    def with_special_tokens_kept(self) -> "Encoder":
        encoders = {name: each.with_special_tokens_kept() for name, each in self._encoders.items()}
        return Encoder(encoders, optional=self._optional, unread=self._unread)

    def with_images(self, prompt: Prompt) -> Prompt:
        return (
            prompt
            if self._unread
            else self._encoders[self.environment_of(prompt.source, prompt.columns)].with_images(prompt)
        )

    def environment_of(self, source: str, row: Mapping[str, Any]) -> str | None:
        if None in self._encoders:
            return None
        if (name := row.get("environment")) not in self._encoders:
            raise unknown_name(f"value of the column 'environment' in {source}:", name, map(str, self._encoders))
        return name
