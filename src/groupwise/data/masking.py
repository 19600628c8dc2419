"""The masking strategies: which tokens of a conversation are trained on."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import nan

from groupwise.data.chat import Chat
from groupwise.data.turns import assistant_spans
from groupwise.errors import GroupwiseError
from groupwise.types import Example, Images, Message, Prompt, Rollout, Span

STRATEGIES = ("sft", "rlhf", "generic")


@dataclass(frozen=True, slots=True)
class Marked:
    """A conversation's tokens, and what is known about them."""

    source: str
    token_ids: Sequence[int]
    prompt_length: int | None = None
    assistant: Sequence[Span] | None = None

    def places(self, strategy: str) -> list[int]:
        """Never the first, which nothing predicts."""
        if strategy == "generic":
            return list(range(1, len(self.token_ids)))
        if strategy == "sft":
            if self.prompt_length is None:
                raise GroupwiseError(
                    f"{self.source}: 'sft' trains on what follows the prompt, and bare tokens do not show where that "
                    "ends. Give the prompt's length (prompt_length), or pass the messages."
                )
            return list(range(max(self.prompt_length, 1), len(self.token_ids)))
        if self.assistant is None:
            raise GroupwiseError(
                f"{self.source}: 'rlhf' trains on the assistant's turns, and bare tokens do not show where those are. "
                "Give an assistant_mask, or pass the messages."
            )
        return [place for start, stop in self.assistant for place in range(max(start, 1), stop)]


def marked_history(chat: Chat, source: str, messages: Sequence[Message], boundary: int | None = None) -> Marked:
    """The prompt is the first `boundary` messages, or else all before the last assistant turn."""
    token_ids, spans = assistant_spans(chat, source, chat.shown(source, messages))
    if boundary is not None and boundary not in spans:
        raise GroupwiseError(
            f"{source}: the prompt ends after message {boundary}, so the next one must be the assistant's."
        )
    prompt_length = spans[max(spans) if boundary is None else boundary][0] if spans else len(token_ids)
    return Marked(source, token_ids, prompt_length, list(spans.values()))


def marked_tokens(source: str, token_ids: Sequence[int], prompt_length: int | None, flags: Sequence | None) -> Marked:
    if prompt_length is not None and not (type(prompt_length) is int and 0 <= prompt_length <= len(token_ids)):
        raise GroupwiseError(f"{source}: prompt_length is {prompt_length!r}, and there are {len(token_ids)} tokens.")
    if flags is not None and (len(flags) != len(token_ids) or any(flag not in (0, 1) for flag in flags)):
        raise GroupwiseError(f"{source}: assistant_mask needs a 0 or a 1 for each of the {len(token_ids)} tokens.")
    spans = None if flags is None else [(place, place + 1) for place, flag in enumerate(flags) if flag]
    return Marked(source, token_ids, prompt_length, spans)


def spans_in_prompt(chat: Chat, prompt: Prompt) -> list[Span]:
    """Of the assistant's turns that the prompt already holds."""
    if all(message["role"] != "assistant" for message in prompt.messages):
        return []
    if prompt.pictures:
        raise GroupwiseError(
            f"{prompt.source}: 'rlhf' cannot find the assistant's turns in a prompt with pictures. Remove "
            "masking_strategy, to train on what the policy writes."
        )
    for each in (chat, replace(chat, split_special_tokens=False)):  # a saved rollout may have been sampled either way
        token_ids, spans = assistant_spans(
            each.with_tools(prompt.tools), prompt.source, prompt.messages, prompting=True
        )
        end = max((stop for _, stop in spans.values()), default=0)
        if tuple(token_ids[:end]) == prompt.token_ids[:end]:
            return list(spans.values())
    raise GroupwiseError(
        f"{prompt.source}: 'rlhf' cannot find the prompt's assistant turns, since its messages now make other "
        "tokens. Use the tools and chat_template_kwargs that it was sampled with, or no masking_strategy."
    )


def rollout_example(
    prompt_ids: Sequence[int],
    rollout: Rollout,
    strategy: str | None,
    in_prompt: Sequence[Span] = (),
    images: Images | None = None,
) -> Example:
    """Without a strategy, exactly the tokens that the policy wrote. Never a picture's placeholders."""
    offset, token_ids = len(prompt_ids), (*prompt_ids, *rollout.token_ids)
    written = [(offset + start, offset + stop) for start, stop in rollout.written]
    marked = Marked("", token_ids, written[0][0], [*in_prompt, *written] if strategy else written)
    places, ends = marked.places(strategy or "rlhf"), [stop for _, stop in written[:-1]]
    if images is not None:
        places = sorted(set(places) - set(images.places))
    routes = dict(zip((place for span in written for place in range(*span)), rollout.routes, strict=False))
    return Example(
        token_ids,
        offset,
        tuple(places),
        tuple(rollout.logps[place - offset] if place >= offset else nan for place in places),
        tuple(bisect_right(ends, place) for place in places),
        tuple(turn.reward for turn in rollout.turns),
        rollout.truncated,
        images,
        tuple(routes.get(place, b"") for place in places) if routes else (),
    )
