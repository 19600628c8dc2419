"""The order in which prompts reach the loop."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice
from os import PathLike
from pathlib import Path
from random import Random
from typing import Any, TypeVar
from zlib import crc32

from groupwise.data.checksums import contents_of, extended
from groupwise.data.prompts import PromptEncoder
from groupwise.data.rows import is_stream, source_rows
from groupwise.data.source import Source, sources_of
from groupwise.errors import GroupwiseError, warn
from groupwise.types import Prompt

Item = TypeVar("Item")


class Feed:
    """Prompts, epoch after epoch. What is left of an epoch starts the next batch, so no prompt is dropped."""

    def __init__(
        self,
        data: Any,
        encode: PromptEncoder,
        check: Callable[[Prompt], None],
        *,
        max_prompt_length: int | None,
        shuffle: bool | None = False,
        seed: int = 0,
        is_read: Callable[[str], bool] = lambda _: True,
        too_long: list[Prompt] | None = None,
    ) -> None:
        """`is_read` tells which columns matter to the run. `too_long` collects such prompts, in place of a warning."""
        self.encode, sources = encode, sources_of(data)
        self._readers = [_Reader(source, encode, check, max_prompt_length, shuffle, too_long) for source in sources]
        self.first = self._readers[0].first
        # Of a stream, only the first row is known.
        self.shows_pictures = any(p.pictures for reader in self._readers for p in reader.prompts or [reader.first])
        lists = [reader.prompts for reader in self._readers]
        self.size = None if None in lists else sum(len(prompts or ()) for prompts in lists)  # None with a stream
        self.one_pass: Iterator[Prompt] = chain.from_iterable(reader.one_pass for reader in self._readers)
        seeds = [f"{seed}" + (f"/{number}" if number else "") for number in range(len(sources))]
        self._endless = _mixed(sources, [each.endless(own) for each, own in zip(self._readers, seeds, strict=True)])
        self.taken, self._checksum = 0, 0
        self._waiting: list[Prompt] = []
        self._contents = partial(contents_of, is_read=is_read)
        self._checksums: dict[str, str] | None = None

    def next_batch(self, size: int, after: int = 0) -> list[Prompt]:
        """The same prompts until `consume`, so that an interruption loses none. Fewer only if a stream ran out."""
        self._waiting.extend(islice(self._endless, max(after + size - len(self._waiting), 0)))
        return self._waiting[after : after + size]

    def consume(self, prompts: int) -> None:
        self.taken += prompts
        self._checksum = checksum((prompt.token_ids for prompt in self._waiting[:prompts]), self._checksum)
        if self.size is None:
            self._checksums = extended(self.checksums, map(self._contents, self._waiting[:prompts]))
        del self._waiting[:prompts]

    @property
    def checksums(self) -> dict[str, str]:
        """Of the prompts, pictures and columns that the run reads: all of them, or of a stream those taken so far."""
        if self._checksums is None:
            self._checksums = extended({}, (self._contents(p) for each in self._readers for p in each.prompts or ()))
        return self._checksums

    @property
    def position(self) -> dict[str, int | None]:
        return {"taken": self.taken, "checksum": self._checksum, "size": self.size}

    def skip(self, prompts: int) -> None:
        while self.taken < prompts and self.next_batch(1):
            self.consume(1)

    @property
    def metrics(self) -> dict[str, float]:
        epoch = {} if self.size is None else {"epoch": self.taken / self.size}
        return epoch | {"prompts/too_long": sum(reader.too_long for reader in self._readers)}


class _Reader:
    """Data with a length is read and checked whole at the start. A stream is checked as it is read, and ends if it
    cannot be read again."""

    def __init__(
        self,
        source: Source,
        encode: PromptEncoder,
        check: Callable[[Prompt], None],
        limit: int | None,
        shuffle: bool | None,
        skipped: list[Prompt] | None,
    ) -> None:
        self._source, self._data, self._skipped = source, source.opened(), skipped
        if shuffle and is_stream(self._data):
            raise GroupwiseError("shuffle_dataset needs data with a length. Shuffle the stream itself, or pass a list.")
        self._encode, self._check, self._limit, self._shuffle = encode, check, limit, shuffle is not False
        self._folder = Path(self._data).expanduser().parent if isinstance(self._data, str | PathLike) else Path()
        self._too_long_when_seen: set[str] = set()
        self.too_long = 0

        first_pass = self._read()
        self.prompts = None if is_stream(self._data) else list(first_pass)
        fitting = self._seen(first_pass if self.prompts is None else self.prompts)
        first = next(fitting, None)
        if first is None:
            raise GroupwiseError(
                f"Every prompt is too long. {self._advice}" if self.too_long else f"The data has no rows: {source}."
            )
        self.first = first
        self.one_pass = chain([first], fitting)
        if skipped is None and self.prompts and self.too_long > len(self._too_long_when_seen):
            warn(f"Skipped {self.too_long} prompts as too long, and kept {len(self.prompts)}. {self._advice}")

    def endless(self, seed: str) -> Iterator[Prompt]:
        if self.prompts is None:
            return chain(self.one_pass, self._reread())
        return self._seen(epochs(self.prompts, self._shuffle, seed))

    @property
    def _advice(self) -> str:
        return (
            f"A prompt may have {self._limit} tokens: max_prompt_length, or the model's context less max_new_tokens. "
            "Prompts are never cut."
        )

    def _read(self) -> Iterator[Prompt]:
        for label, row in source_rows(self._source, self._data, self._encode.columns):
            prompt = self._encode(label, row, self._folder)
            self._check(prompt)
            if self._limit is None or len(prompt.token_ids) <= self._limit:
                yield prompt
                continue
            self.too_long += 1
            if self._skipped is not None:
                self._skipped.append(prompt)
            elif self.too_long == 1 and is_stream(self._data):
                warn(f"Skipping {label} as too long; prompts/too_long counts all such. {self._advice}")

    def _seen(self, prompts: Iterable[Prompt]) -> Iterator[Prompt]:
        """The length of a prompt with pictures shows only now."""
        for prompt in prompts:
            if prompt.source in self._too_long_when_seen and self.prompts is not None:
                continue
            prompt = self._encode.seen(prompt)
            if self._limit is None or len(prompt.token_ids) <= self._limit:
                yield prompt
                continue
            if self._skipped is not None:
                self._skipped.append(replace(prompt, images=None))
            elif not self._too_long_when_seen:
                warn(
                    f"Skipping {prompt.source}, which has {len(prompt.token_ids)} tokens with its pictures; "
                    f"prompts/too_long counts all such. {self._advice}"
                )
            self._too_long_when_seen.add(prompt.source)
            self.too_long += 1

    def _reread(self) -> Iterator[Prompt]:
        while (first := next(prompts := self._seen(self._read()), None)) is not None:
            yield first
            yield from prompts


def checksum(sequences: Iterable[tuple[int, ...]], so_far: int = 0) -> int:
    for token_ids in sequences:
        so_far = crc32(str(token_ids).encode(), so_far)
    return so_far


def epochs(items: list[Item], shuffle: bool, seed: str) -> Iterator[Item]:
    for epoch in count():
        yield from Random(f"{seed}/order/{epoch}").sample(items, len(items)) if shuffle else items


def _mixed(sources: Sequence[Source], feeds: Sequence[Iterator[Prompt]]) -> Iterator[Prompt]:
    """Always from the source that is furthest behind its share, so that every batch is close to the weights."""
    taken = dict.fromkeys(range(len(sources)), 0)
    while taken:
        number = min(taken, key=lambda each: (taken[each] + 0.5) / sources[each].weight)
        if (prompt := next(feeds[number], None)) is not None:
            taken[number] += 1
            yield prompt
            continue
        del taken[number]
        if taken:
            warn(f"The stream {sources[number]} ran out. The other sources go on without it.")
