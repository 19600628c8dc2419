"""An agent's episode as a tree of tokens. A call goes on from the exchange that it extends, or else starts a branch.

Each branch is one `Request`, whose turns the engine writes. What the policy wrote is never tokenized again.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from random import Random
from typing import Any
from zlib import crc32

from groupwise.data.chat.messages import call_id, normalized_messages
from groupwise.engine.request import Request
from groupwise.engine.sampling_params import SamplingParams
from groupwise.envs.agents.calls import Answer, ApiError, Call
from groupwise.envs.agents.config import SOURCE, AgentConfig
from groupwise.envs.agents.history import History
from groupwise.reasoning import split_reasoning
from groupwise.types import FORCED, Branch, FinishReason, Message, Prompt, Rollout, Turn

_TAIL = 16  # tokens, which hold any tag that opens the reasoning
_UNLIMITED = 1 << 20  # tokens, for a model that states no context length


@dataclass(eq=False)
class _Branch:
    request: Request
    opening: Prompt  # the first of its line, after which the template is asked what comes between two turns
    messages: list[Message]
    turns: list[Turn] = field(default_factory=list)


@dataclass(frozen=True)
class _Exchange:
    """A call that has been answered."""

    branch: _Branch
    end: int  # of its turn, among the request's tokens
    message: Message

    @property
    def token_ids(self) -> list[int]:
        return [*self.branch.request.prompt.token_ids, *self.branch.request.token_ids[: self.end]]

    @property
    def is_last(self) -> bool:
        """Whether its branch still ends with it."""
        return self.branch.request.finish_reason is not None and len(self.branch.request.token_ids) == self.end


class EpisodeTree:
    """The branches of one episode. `first` has its row's prompt, and becomes the request of the first branch."""

    def __init__(
        self, config: AgentConfig, first: Request, settings: SamplingParams, stop_ids: Collection[int]
    ) -> None:
        self._config, self._first, self._settings, self._stop_ids = config, first, settings, stop_ids
        self._row, self._stop, self._seed = first.prompt, first.stop, hash(first.random.getstate()[1])
        self._longest = config.longest_context(settings) or _UNLIMITED
        self._branches: list[_Branch] = []
        self._unanswered: dict[Request, tuple[_Branch, Call]] = {}
        self._chats, self._continued = History[_Exchange](), list[tuple[str | None, _Exchange]]()
        self._call_ids, self._repeats, self._calls = map(call_id, count()), Counter[int](), 0
        self.finish_reason: FinishReason = "stop"  # by its last call

    @property
    def opening(self) -> Prompt | None:
        """The context of its first call, if it has made one."""
        return self._branches[0].request.prompt if self._branches else None

    def begin(self, call: Call) -> Request:
        """Returns the request that will write a call's answer. A call that is refused leaves no trace in the tree."""
        config, settings = self._config, self._settings
        if self._calls == settings.max_turns:
            self.finish_reason = "turns"
            raise config.refusal(f"An episode may make max_turns={self._calls} calls", "max_turns_exceeded", "that")
        config.check_settings(call, settings)
        if call.messages:
            call = replace(call, messages=_as_shown(call, config))
        stop = self._stop.narrowed(call.stop, call.max_tokens)
        earlier, added, messages = self._extension(call) if call.messages else self._continuation(call.prompt)
        context = [*(earlier.token_ids if earlier else ()), *added]
        goes_on = earlier is not None and earlier.is_last
        if earlier and goes_on and earlier.end + len(added) >= settings.max_new_tokens:
            raise self._too_long(goes_on=True)
        if not goes_on and len(context) > self._longest:
            raise self._too_long(goes_on=False)
        make_guide = config.guide_for(call, settings, stop.ids, context)

        if earlier and goes_on:
            (branch := earlier.branch).request.start_turn(added)
            branch.messages += messages
        else:
            shown = call.messages or [{"role": "user", "content": config.decode(context)}]
            prompt = replace(self._row, token_ids=tuple(context), messages=tuple(shown), tools=tuple(call.tools))
            branch = _Branch(self._request_for(prompt), earlier.branch.opening if earlier else prompt, [*shown])
            self._branches.append(branch)
        branch.request.stop, branch.request.make_guide = stop, make_guide
        self._unanswered[branch.request], self._calls = (branch, call), self._calls + 1
        return branch.request

    def answer(self, request: Request) -> Answer:
        """Records a request's finished turn, and returns it as the answer to its call."""
        (branch, call), start, config = self._unanswered.pop(request), request.turn_start, self._config
        tokens, before = request.token_ids[start:], [*request.prompt.token_ids, *request.token_ids[:start]]
        written = request.stop.text(tokens)
        text = written[: min((written.index(each) for each in call.stop if each in written), default=None)]
        dialogue = config.dialogue.with_tools(() if call.most_calls == 0 else call.tools)
        message, malformed = dialogue.read(request.prompt, before, tokens, text)
        if calls := [{**each, "id": next(self._call_ids)} for each in message.get("tool_calls", ())[: call.most_calls]]:
            message = {**message, "tool_calls": calls}
        span, counts = (
            (start, len(request.token_ids)),
            {"tool_calls": len(calls) + malformed, "tool_failures": malformed},
        )
        branch.turns.append(Turn(span, text=written, message=len(branch.messages), **counts))  # type: ignore[arg-type]
        branch.messages.append(message)

        exchange, reasoning, content = _Exchange(branch, span[1], message), "", text
        if call.messages:
            reasoning, content = split_reasoning(message["content"], config.decode(before[-_TAIL:]))
            content = content if content == message["content"] else content.lstrip()
            self._chats.add(call.tools, call.messages, {**message, "content": content}, exchange)
        else:
            so_far = call.prompt + config.decode(tokens) if isinstance(call.prompt, str) else None
            self._continued.append((so_far, exchange))
        is_cut = request.finish_reason == "length"
        self.finish_reason = "length" if is_cut else "stop"
        reason: Any = "tool_calls" if calls else self.finish_reason
        return Answer(content, reasoning, calls, reason, len(before), tokens, request.logps[start:])

    def rollout(self, prompt: Prompt, policy_version: int) -> Rollout:
        """Returns the branches one after another, without the start of the first, which the group's `prompt` has."""
        if not self._branches:  # a row of the loss needs a token after another, and a forced one is masked
            filler = (min(self._stop.ids, default=0),) * (1 if prompt.token_ids else 2)
            size = len(filler)
            return Rollout(filler, (math.nan,) * size, "", "stop", policy_version, supports=(FORCED,) * size)
        token_ids, logps, messages = list[int](), list[float](), list[Message]()
        turns, branches = list[Turn](), list[Branch]()
        for branch in self._branches:
            skipped = Branch(0, 0) if branches else Branch(len(prompt.token_ids), len(prompt.messages))
            branches.append(Branch(len(token_ids), len(messages)))
            token_ids += (context := branch.request.prompt.token_ids[skipped.start :])
            offset, first = len(token_ids), len(messages) - skipped.message
            for turn in branch.turns:
                span = (offset + turn.span[0], offset + turn.span[1])
                turns.append(replace(turn, span=span, message=first + (turn.message or 0)))
            token_ids += branch.request.token_ids
            logps += [math.nan] * len(context) + branch.request.logps
            messages += branch.messages[skipped.message :]
        requests = [branch.request for branch in self._branches]
        versions = tuple(chain(*(each.versions for each in requests)))
        supports = tuple(chain(*(each.supports or [b""] * each.drawn for each in requests)))
        return Rollout(
            *(tuple(token_ids), tuple(logps), "", self.finish_reason, min(versions, default=policy_version)),
            turns=tuple(turns),
            messages=tuple(messages),
            routes=tuple(chain(*(each.routes for each in requests))),
            versions=versions,
            supports=supports if any(supports) else (),
            branches=tuple(branches),
        )

    def _extension(self, call: Call) -> tuple[_Exchange | None, list[int], Sequence[Message]]:
        """Returns the exchange that a chat extends, if any, and the tokens and messages that it adds."""
        dialogue, (found, known) = (
            self._config.dialogue.with_tools(call.tools),
            self._chats.extended_by(call.tools, call.messages),
        )
        earlier, rest = _likeliest(found), call.messages[known:]
        goes_on = earlier is not None and earlier.is_last
        most = self._settings.max_new_tokens if goes_on else self._longest + 1
        if earlier is None:
            added = dialogue.first(SOURCE, rest, most)
        else:
            opening, last_token = earlier.branch.opening, earlier.branch.request.token_ids[earlier.end - 1]
            added = dialogue.between(opening, earlier.message, last_token, rest, self._stop_ids, most)
        if added is None:
            raise self._too_long(goes_on=goes_on)
        return earlier, added, rest

    def _continuation(self, prompt: str | Sequence[int]) -> tuple[_Exchange | None, list[int], Sequence[Message]]:
        """Does the same for plain text or token ids, which extend an exchange if they begin with all of it."""
        config, given = self._config, prompt if isinstance(prompt, str) else list(prompt)
        starts = [(text if isinstance(prompt, str) else each.token_ids, each) for text, each in self._continued]
        starts = [(start, each) for start, each in starts if start and given[: len(start)] == start]
        known = max((len(start) for start, _ in starts if start), default=0)
        earlier = _likeliest([each for start, each in starts if start and len(start) == known])
        most = self._longest + self._settings.max_new_tokens
        if (added := config.plain_tokens(given[known:], most, is_first=earlier is None)) is None:
            raise self._too_long(goes_on=earlier is not None and earlier.is_last)
        return earlier, added, [{"role": "user", "content": config.decode(added)}] * bool(added)

    def _request_for(self, prompt: Prompt) -> Request:
        """Returns a new branch's request. Its draws follow from its context, whenever the call has arrived."""
        if not self._branches:
            self._first.prompt = prompt
            return self._first
        self._repeats[context := crc32(str(prompt.token_ids).encode())] += 1
        random, first = Random(f"{self._seed}/{context}/{self._repeats[context]}"), self._first
        return Request(prompt, random, self._stop, first.order, first.banned, is_an_episode=True)

    def _too_long(self, *, goes_on: bool) -> ApiError:
        self.finish_reason, most = "length", self._settings.max_new_tokens
        if goes_on:
            limit, fix = f"A conversation may grow by max_new_tokens={most} tokens, with its replies", "that"
        else:
            limit = f"The maximum context length of a new conversation is {self._longest:,} tokens"
            fix = "max_prompt_length or kv_cache_tokens if you have set them, or else lower max_new_tokens"
        return self._config.refusal(limit, "context_length_exceeded", fix)


def _likeliest(exchanges: Sequence[_Exchange]) -> _Exchange | None:
    """Chooses among exchanges that mean the same: the latest that nothing has extended yet, if there is one."""
    return max(reversed(exchanges), key=lambda each: each.is_last, default=None)


def _as_shown(call: Call, config: AgentConfig) -> list[Message]:
    """Returns a call's messages as the template takes them. Some templates want a result to name its tool."""
    names, messages = dict[str, str](), []
    for message in normalized_messages(SOURCE, call.messages):
        names |= {each["id"]: each["function"]["name"] for each in message.get("tool_calls", ())}
        is_a_result = message["role"] == "tool" and message.get("tool_call_id") in names
        messages.append({"name": names[message["tool_call_id"]], **message} if is_a_result else message)
    return config.encode.chat.with_tools(call.tools).shown(SOURCE, messages)
