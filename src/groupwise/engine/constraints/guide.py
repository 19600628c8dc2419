"""Says, token by token, what a request may draw: by its grammar, and by its thinking budget."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from groupwise.engine.constraints.grammar import grammar_for
from groupwise.engine.constraints.vocabulary import llguidance_tokenizer
from groupwise.engine.sampling_params import SamplingParams
from groupwise.errors import GroupwiseError, optional_package
from groupwise.model.head.supports import bytes_for, encoded
from groupwise.reasoning import REASONING, closing_tag_for
from groupwise.types import FORCED, Prompt

_TAIL = 16  # tokens, which hold any tag
_BEFORE_CLOSING = {"<|channel|>final<|message|>": "<|end|><|start|>assistant"}  # gpt-oss's answer is another message

# Takes the tokens before a turn, and returns the guide of that turn.
MakeGuide = Callable[[Sequence[int]], "Guide"]


class Guides:
    """Makes the guides of one tokenizer, for a head of `vocabulary` tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocabulary: int) -> None:
        self.tokenizer, self.vocabulary = tokenizer, vocabulary
        self.matcher = lru_cache(maxsize=256)(self._matcher)
        # Most steps repeat a mask, and all that have it then share one support.
        self.support = lru_cache(maxsize=1024)(lambda bits: encoded(np.frombuffer(bits, np.uint8)[None])[0])

    def of(self, prompt: Prompt, settings: SamplingParams, stop_ids: Collection[int]) -> MakeGuide | None:
        """Returns what makes a prompt's guides, or None if it may draw anything."""
        grammar = grammar_for(settings.constraint, prompt.columns, prompt.source)
        return self.following(grammar, settings, stop_ids, prompt.source)

    def following(
        self, grammar: str | None, settings: SamplingParams, stop_ids: Collection[int], source: str
    ) -> MakeGuide | None:
        if grammar is None and settings.thinking_budget is None:
            return None
        return partial(Guide, self, grammar, settings.thinking_budget, stop_ids, source)

    @cached_property
    def tag_ids(self) -> dict[str, int]:
        """The tags of reasoning that are one token."""
        ids = {tag: self.tokenizer.encode(tag, add_special_tokens=False) for pair in REASONING for tag in pair}
        return {tag: each[0] for tag, each in ids.items() if len(each) == 1 and self.text(each) == tag}

    def text(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    @cached_property
    def for_llguidance(self) -> Any:
        return llguidance_tokenizer(self.tokenizer, self.vocabulary)

    def _matcher(self, grammar: str) -> Any:
        return optional_package("llguidance", "constraints").LLMatcher(self.for_llguidance, grammar, log_level=0)


class Guide:
    """Follows one turn. Its grammar applies to the answer, which comes after any reasoning."""

    def __init__(
        self,
        guides: Guides,
        grammar: str | None,
        budget: int | None,
        stop_ids: Collection[int],
        source: str,
        before: Sequence[int],
    ) -> None:
        self._guides, self._left, self._stop_ids, self._source = guides, budget, [*stop_ids], source
        self._matcher = None if grammar is None else guides.matcher(grammar).deep_copy()
        self._tail: list[int] = []  # since the last tag
        self._forced: list[int] = []
        self._closing = closing_tag_for(guides.text(before[-_TAIL:]))
        # With a grammar, only a token that is the whole tag can part the reasoning from the answer exactly.
        if self._matcher and self._closing and self._closing not in guides.tag_ids:
            raise GroupwiseError(
                f"{source} opens the model's reasoning, and {self._closing} is not one token, so a constraint cannot "
                "begin exactly after it. Turn the reasoning off, or remove constraint."
            )
        may_open = self._matcher and budget is not None and self._closing is None
        ids = guides.tag_ids if may_open else {}
        self._openings = {ids[start]: end for start, end in REASONING if start in ids and end in ids}
        self._close_if_spent()

    def allowed(self) -> tuple[np.ndarray | None, bytes]:
        """Returns the bits of the tokens that may come next, or None for any, and the support to record."""
        size = bytes_for(self._guides.vocabulary)
        if self._forced:
            return _with(np.zeros(size, np.uint8), self._forced[:1], True), FORCED
        if self._matcher is None:
            return None, b""
        if self._closing:  # it may not end before its answer
            bits = _with(np.full(size, 255, np.uint8), self._stop_ids, False)
        else:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)[:size].copy()
            _with(bits, [self._guides.for_llguidance.eos_token], False)
            _with(_with(bits, self._stop_ids, self._matcher.is_accepting()), [*self._openings], True)
            if self._matcher.is_error() or not bits.any():
                why = self._matcher.get_error().partition("\n")[0] or "no token fits it"
                raise GroupwiseError(f"The constraint of {self._source} cannot go on: {why}. Simplify it.")
        return bits, self._guides.support(bits.tobytes())

    def advance(self, token: int) -> None:
        """Takes the token that was drawn."""
        openings, self._openings, closing = self._openings, {}, self._closing
        if self._forced:
            del self._forced[0]
            return
        if closing and self._left is not None:
            self._left -= 1
        if self._matcher is None:
            self._follow_the_text(token)
        elif closing:
            self._closing = None if token == self._guides.tag_ids[closing] else closing
        elif token in openings:
            self._closing = openings[token]
        elif token not in self._stop_ids:
            self._matcher.consume_token(token)
        self._close_if_spent()

    def _follow_the_text(self, token: int) -> None:
        self._tail = [*self._tail[1 - _TAIL :], token]
        text = self._guides.text(self._tail)
        if self._closing is None:
            self._closing = next((closing for opening, closing in REASONING if opening in text), None)
        elif self._closing in text:
            self._closing, self._tail = None, []

    def _close_if_spent(self) -> None:
        if self._closing and self._left is not None and self._left <= 0:
            ending = _BEFORE_CLOSING.get(self._closing, "") + self._closing
            self._forced = self._guides.tokenizer.encode(ending, add_special_tokens=False)
            self._closing, self._tail = None, []


def _with(bits: np.ndarray, tokens: Sequence[int], is_allowed: bool) -> np.ndarray:
    """Sets or clears the bits of some tokens, in place."""
    for token in tokens:
        bit = 1 << token % 8
        bits[token // 8] = bits[token // 8] | bit if is_allowed else bits[token // 8] & 255 - bit
    return bits
