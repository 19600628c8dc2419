"""The order in which prompts reach the loop."""

from collections.abc import Callable, Iterator
from itertools import chain, count, islice
from random import Random
from typing import Any

from groupwise.data.prompts import PromptEncoder
from groupwise.data.rows import is_stream, read_rows
from groupwise.errors import GroupwiseError, warn
from groupwise.types import Prompt


class Feed:
    """Prompts, epoch after epoch. What is left of an epoch starts the next batch, so no prompt is dropped.

    Data with a length is read and checked whole at the start. A stream is checked as it is read, and ends the
    feed if it cannot be read again.
    """

    def __init__(
        self,
        data: Any,
        encode: PromptEncoder,
        check: Callable[[Prompt], None],
        *,
        max_prompt_length: int | None,
        shuffle: bool | None = False,
        seed: int = 0,
    ) -> None:
        if shuffle and is_stream(data):
            raise GroupwiseError("shuffle_dataset needs data with a length. Shuffle the stream itself, or pass a list.")
        self._data, self.encode, self._check, self._limit = data, encode, check, max_prompt_length
        self.too_long = 0
        self._taken = 0
        self._waiting: list[Prompt] = []

        first_pass = self._read()
        self.prompts = None if is_stream(data) else list(first_pass)  # None for a stream
        first = next(iter(self.prompts or first_pass), None)
        if first is None:
            raise GroupwiseError(
                f"Every prompt is too long. {self._advice}" if self.too_long else "The data has no rows."
            )
        self.first = first
        if self.prompts is None:
            self.one_pass: Iterator[Prompt] = chain([first], first_pass)
            self._endless: Iterator[Prompt] = chain(self.one_pass, self._reread())
        else:
            self.one_pass = iter(self.prompts)
            self._endless = _epochs(self.prompts, shuffle is not False, seed)
            if self.too_long:
                warn(f"Skipped {self.too_long} prompts as too long, and kept {len(self.prompts)}. {self._advice}")

    def next_batch(self, size: int, after: int = 0) -> list[Prompt]:
        """The same prompts until `consume`, so that an interruption loses none. Fewer only if a stream ran out."""
        self._waiting.extend(islice(self._endless, max(after + size - len(self._waiting), 0)))
        return self._waiting[after : after + size]

    def consume(self, prompts: int) -> None:
        self._taken += prompts
        del self._waiting[:prompts]

    @property
    def metrics(self) -> dict[str, float]:
        epoch = {} if self.prompts is None else {"epoch": self._taken / len(self.prompts)}
        return epoch | {"prompts/too_long": self.too_long}

    @property
    def _advice(self) -> str:
        return (
            f"A prompt may have {self._limit} tokens: max_prompt_length, or the model's context less max_new_tokens. "
            "Prompts are never cut."
        )

    def _read(self) -> Iterator[Prompt]:
        for source, row in read_rows(self._data, self.encode.columns):
            prompt = self.encode(source, row)
            self._check(prompt)
            if self._limit is None or len(prompt.token_ids) <= self._limit:
                yield prompt
                continue
            self.too_long += 1
            if self.too_long == 1 and is_stream(self._data):
                warn(f"Skipping {source} as too long; prompts/too_long counts all such. {self._advice}")

    def _reread(self) -> Iterator[Prompt]:
        while (first := next(prompts := self._read(), None)) is not None:
            yield first
            yield from prompts


def _epochs(prompts: list[Prompt], shuffle: bool, seed: int) -> Iterator[Prompt]:
    for epoch in count():
        yield from Random(f"{seed}/order/{epoch}").sample(prompts, len(prompts)) if shuffle else prompts
