"""The state of a completion while it is generated, the rules that stop it, and what an engine does with it."""

import math
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, field
from random import Random
from typing import Protocol

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from groupwise.engine.constraints.guide import Guide, MakeGuide
from groupwise.engine.sampling_params import SamplingParams
from groupwise.types import FORCED, FinishReason, Prompt, Rollout, Support


def declared_stop_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Returns the EOS token ids of the tokenizer, the generation config and the model's config.

    Chat models often end a turn with an id that only their generation config names.
    """
    ids: set[int] = set()
    for source in (tokenizer, model.generation_config, model.config.get_text_config()):
        declared = getattr(source, "eos_token_id", None)
        ids.update([declared] if isinstance(declared, int) else declared or ())
    return ids


def ids_without_text(tokenizer: PreTrainedTokenizerBase, head_size: int) -> set[int]:
    """Returns the LM head's ids for which the tokenizer has no token. A head is often padded to a round size."""
    return set(range(head_size)) - set(tokenizer.get_vocab().values())


@dataclass(frozen=True)
class TokenRules:
    """The stop tokens and banned tokens that follow from a model's config, tokenizer and chat template."""

    stop: frozenset[int]
    stop_in_a_chat: frozenset[int]  # with the template's end of turn
    banned: tuple[int, ...] = ()  # never drawn


class StopRule:
    """The conditions that end a turn: stop tokens, stop strings and length limits."""

    def __init__(
        self, settings: SamplingParams, declared_ids: Collection[int], tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self._tokenizer, self.strings = tokenizer, settings.stop_strings
        self.ids = {*declared_ids, *settings.stop_token_ids}
        self._most, self._most_in_a_turn = settings.max_new_tokens, settings.max_turn_tokens or settings.max_new_tokens

    def narrowed(self, strings: Sequence[str], most_in_a_turn: int | None) -> "StopRule":
        """Returns a rule under which a turn also ends at these strings, or after so many tokens."""
        rule = copy(self)
        rule.strings = (*strings, *self.strings)
        rule._most_in_a_turn = min(self._most_in_a_turn, most_in_a_turn or self._most_in_a_turn)
        return rule

    @property
    def longest_string(self) -> int:
        """In tokens. A token has at least one byte. One more is read, since some tokenizers drop a leading space."""
        return max((len(string.encode()) for string in self.strings), default=0) + 1

    def tokens_left(self, length: int, turn_start: int) -> int:
        """Returns how many more tokens a turn may have, after `length` tokens of the completion."""
        return min(self._most, turn_start + self._most_in_a_turn) - length

    def finish_reason(self, token_ids: list[int], turn_start: int) -> FinishReason | None:
        """Returns why the turn that began at `turn_start` has ended, or None if it goes on."""
        tail = token_ids[max(len(token_ids) - self.longest_string, turn_start) :]
        if token_ids[-1] in self.ids or (self.strings and self._end_of_stop_string(self._decode(tail))):
            return "stop"
        return None if self.tokens_left(len(token_ids), turn_start) else "length"

    def tokens_to_a_string(self, before: list[int], new: list[int]) -> int | None:
        """Returns how many of a turn's `new` tokens it takes to complete a stop string, or None if they do not."""
        for count in range(1, len(new) + 1):
            if self._end_of_stop_string(self._decode([*before, *new[:count]][-self.longest_string :])):
                return count
        return None

    def text(self, token_ids: list[int]) -> str:
        """Decodes a turn, without its stop token or anything after a stop string.

        The stop string itself stays. So do special tokens, since answer tags may be among them.
        """
        text = self._decode(token_ids[:-1] if token_ids[-1] in self.ids else token_ids)
        return text[: self._end_of_stop_string(text)]

    def _end_of_stop_string(self, text: str) -> int | None:
        return min((text.index(string) + len(string) for string in self.strings if string in text), default=None)

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


@dataclass(slots=True, eq=False)
class Request:
    """One completion in progress: its prompt, and its tokens and log-probs so far. It may span several turns."""

    prompt: Prompt
    random: Random  # its own stream, so that its draws do not depend on what else is in the batch
    stop: StopRule
    order: int = 0  # an engine serves lower ones first
    banned: tuple[int, ...] = ()  # token ids that it may not draw
    is_an_episode: bool = False  # so that another turn may follow
    make_guide: MakeGuide | None = None  # if its turn has a constraint or a thinking budget
    token_ids: list[int] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)
    drawn: int = 0  # how many of its tokens were sampled
    finish_reason: FinishReason | None = None  # of the turn
    turn_start: int = 0
    routes: list[bytes] = field(default_factory=list)  # each sampled token's experts, in a mixture of experts
    versions: list[int] = field(default_factory=list)  # each sampled token's policy version, if that can change
    supports: list[Support] = field(default_factory=list)  # each sampled token's, if any may be narrowed

    def draws(self, count: int) -> np.ndarray:
        """Returns the uniform numbers for its next `count` tokens. The n-th that it samples always gets the n-th."""
        *key, position = self.random.getstate()[1]
        generator = np.random.RandomState(0)  # the same algorithm as Python's, without a call for each number
        generator.set_state(("MT19937", np.array(key, np.uint32), position, 0, 0.0))
        return generator.random_sample(self.drawn + count)[self.drawn :]

    def guide(self) -> Guide | None:
        """Returns a guide that has followed the turn so far, if the request needs one."""
        if self.make_guide is None:
            return None
        guide = self.make_guide([*self.prompt.token_ids, *self.token_ids[: self.turn_start]])
        for token in self.token_ids[self.turn_start :]:
            guide.advance(token)
        return guide

    def extend(
        self,
        tokens: list[int],
        logps: list[float],
        routes: Sequence[bytes] = (),
        version: int | None = None,
        supports: Sequence[Support] = (),
    ) -> None:
        """Records sampled tokens, and sets `finish_reason` if the last ends the turn."""
        if not tokens:
            return
        self.token_ids += tokens
        if FORCED in supports:
            logps = [math.nan if each == FORCED else logp for logp, each in zip(logps, supports, strict=True)]
        self.logps += logps
        if supports or self.supports:  # only some turns may be narrowed
            self.supports += [b""] * (self.drawn - len(self.supports)) + [*(supports or [b""] * len(tokens))]
        self.routes += routes
        self.versions += [] if version is None else [version] * len(tokens)
        self.drawn += len(tokens)
        self.finish_reason = self.stop.finish_reason(self.token_ids, self.turn_start)

    def start_turn(self, after: list[int]) -> None:
        """Starts a new turn after appending `after`, tokens that the policy did not write. Their log-probs are NaN."""
        self.token_ids += after
        self.logps += [math.nan] * len(after)
        self.finish_reason, self.turn_start = None, len(self.token_ids)

    def rollout(self, policy_version: int) -> Rollout:
        """Returns the finished request as a `Rollout`. `policy_version` applies if its tokens have no `versions`."""
        assert self.finish_reason is not None
        text = self.stop.text(self.token_ids[self.turn_start :])
        return Rollout(
            tuple(self.token_ids),
            tuple(self.logps),
            text,
            self.finish_reason,
            min(self.versions, default=policy_version),
            routes=tuple(self.routes),
            versions=tuple(self.versions),
            supports=tuple(self.supports) if any(self.supports) else (),
        )


class Engine(Protocol):
    """Writes requests' turns. A request can be added at any time, and again for its next turn."""

    @property
    def is_busy(self) -> bool:
        """Whether any request's turn is unfinished."""

    def add(self, request: Request) -> None: ...

    def step(self) -> list[Request]:
        """Does a little work, and returns the requests whose turn has ended."""

    def close(self) -> None:
        """Drops the unfinished requests. They keep their tokens, so another engine can go on with them."""
