"""The state of a completion while it is generated, and the rules that stop it."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from random import Random

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from groupwise.calling import PROGRESS
from groupwise.engine.sampling_params import SamplingParams
from groupwise.types import FinishReason, Prompt, Rollout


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
        self._settings, self._tokenizer = settings, tokenizer
        self.ids = {*declared_ids, *settings.stop_token_ids}
        # A token has at least one byte. One more is read, since some tokenizers drop the first one's leading space.
        self._tail = max((len(string.encode()) for string in settings.stop_strings), default=0) + 1

    def finish_reason(self, token_ids: list[int], turn_start: int) -> FinishReason | None:
        """Returns why the turn that began at `turn_start` has ended, or None if it goes on."""
        settings, length = self._settings, len(token_ids)
        if token_ids[-1] in self.ids:
            return "stop"
        tail = token_ids[max(length - self._tail, turn_start) :]
        if settings.stop_strings and self._end_of_stop_string(self._decode(tail)):
            return "stop"
        return (
            "length" if length == settings.max_new_tokens or length - turn_start == settings.max_turn_tokens else None
        )

    def text(self, token_ids: list[int]) -> str:
        """Decodes a turn, without its stop token or anything after a stop string.

        The stop string itself stays. So do special tokens, since answer tags may be among them.
        """
        text = self._decode(token_ids[:-1] if token_ids[-1] in self.ids else token_ids)
        return text[: self._end_of_stop_string(text)]

    def _end_of_stop_string(self, text: str) -> int | None:
        strings = self._settings.stop_strings
        return min((text.index(string) + len(string) for string in strings if string in text), default=None)

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


@dataclass(slots=True, eq=False)
class Request:
    """One completion in progress: its prompt, and its tokens and log-probs so far. It may span several turns."""

    prompt: Prompt
    random: Random  # its own stream, so that its draws do not depend on what else is in the batch
    stop: StopRule
    token_ids: list[int] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None  # of the turn
    turn_start: int = 0
    waiting: bool = False  # for a tool's or environment's reply, after which it may write another turn
    banned: tuple[int, ...] = ()  # token ids that it may not draw
    routes: list[bytes] = field(default_factory=list)  # each sampled token's experts, in a mixture of experts
    versions: list[int] = field(default_factory=list)  # each sampled token's policy version, from a vLLM server

    def append(self, token: int, logp: float, route: bytes = b"") -> None:
        """Records a sampled token, and sets `finish_reason` if it ends the turn."""
        PROGRESS.tick()
        if route:
            self.routes.append(route)
        self.token_ids.append(token)
        self.logps.append(logp)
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
        )


# An engine's hook for multi-turn episodes. It sends finished turns to their tools or environment, and appends the
# replies that have arrived. It returns once some request can generate, or none is waiting.
Exchange = Callable[[Sequence[Request]], None]


def no_exchange(_requests: Sequence[Request]) -> None:
    """Does nothing. It is the `Exchange` for single-turn requests."""
