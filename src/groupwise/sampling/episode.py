"""One episode: the policy's turns, and the tools and environment that reply to them."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any, Protocol

from groupwise.calling import described
from groupwise.errors import GroupwiseError
from groupwise.event_loop import Worker
from groupwise.sampling.draft import Draft
from groupwise.sampling.environment import Environment, ProtocolError
from groupwise.sampling.settings import SamplingSettings
from groupwise.sampling.tools import Toolbox, failure
from groupwise.types import FinishReason, Message, Prompt, Rollout, ToolOutcome, Turn

_LONG_REPLY = 2000  # characters


class Dialogue(Protocol):
    """The model's own way of writing a conversation."""

    def opened(self, prompt: Prompt, observation: str | None) -> Prompt: ...

    def read(self, prompt: Prompt, before: Sequence[int], turn: Sequence[int], text: str) -> tuple[Message, bool]:
        """The turn as a message, and whether it holds a tool call that cannot be read."""

    def between(
        self,
        prompt: Prompt,
        turn: Message,
        last_token: int,
        replies: Sequence[Message],
        stop_ids: Collection[int],
        most: int,
    ) -> list[int] | None:
        """The tokens from the end of one turn to the start of the next. None if they are `most` or more."""


@dataclass(frozen=True)
class Agent:
    dialogue: Dialogue
    toolbox: Toolbox
    environment: Callable[[], Any] | None
    most_episodes: int  # open at a time
    context_length: int | None
    episode: Callable[..., "Episode"] | None = None  # in place of Episode, called in the order of the rollouts
    on_error: str | float = "stop"  # when the environment's step raises: as on_reward_error
    warned: set[str] = field(default_factory=set)  # of whose oversized replies


@dataclass(slots=True)
class Reply:
    messages: list[Message] = field(default_factory=list)
    reward: float | None = None
    done: bool = False
    tool_failures: int = 0
    tool_outcomes: tuple[ToolOutcome, ...] = ()


class Episode:
    """Users' code runs on the episode's own thread. All else here runs on the sampler's."""

    _worker_class = Worker

    def __init__(self, agent: Agent, draft: Draft, settings: SamplingSettings, stop_ids: Collection[int]) -> None:
        self._agent, self.draft, self._settings, self._stop_ids = agent, draft, settings, stop_ids
        self._worker = self._worker_class()
        self._environment: Environment | None = None
        self._turns: list[Turn] = []
        self._messages: list[Message] = []
        self._spent = 0.0
        self.pending: Future = Future()
        self.deadline = 0.0
        self.over = False
        self.trouble: str | None = None

    def reset(self, seed: int) -> None:
        def job() -> str | None:
            if self._agent.environment is None:
                return None
            self._environment = Environment(self._agent.environment, self._worker)
            return self._environment.reset(self.draft.prompt, seed)

        self._submit(job)

    def start(self) -> None:
        """Once `reset` is done. A failure here is not the model's doing, so it ends the run."""
        source = self.draft.prompt.source
        if not self.pending.done():
            raise GroupwiseError(
                f"The environment's reset did not return within episode_timeout={self._settings.episode_timeout:g} "
                f"seconds, for {source}. Check that it can start, or raise that."
            )
        if isinstance(error := self.pending.exception(), GroupwiseError):
            raise error
        if error is not None:
            raise GroupwiseError(f"Starting the environment for {source} raised {described(error)}.") from error
        self.draft.prompt = prompt = self._agent.dialogue.opened(self.draft.prompt, self.pending.result())
        context = self._agent.context_length
        if context is not None and len(prompt.token_ids) + self._settings.max_new_tokens > context:
            raise GroupwiseError(
                f"With the environment's first observation, {source} has {len(prompt.token_ids)} tokens, which with "
                f"max_new_tokens exceeds the model's context of {context}. Shorten it, or lower max_new_tokens."
            )

    def send_turn(self) -> None:
        draft, start = self.draft, self.draft.turn_start
        tokens, before = draft.token_ids[start:], [*draft.prompt.token_ids, *draft.token_ids[:start]]
        text = draft.stop.text(tokens)
        message, malformed = self._agent.dialogue.read(draft.prompt, before, tokens, text)
        calls = message.get("tool_calls", ())
        self._messages.append(message)
        self._turns.append(Turn((start, len(draft.token_ids)), tool_calls=len(calls) + malformed))
        if not calls and not malformed and self._environment is None:
            return self._end(draft.finish_reason)
        draft.waiting = True
        self._submit(lambda: self._reply(text, calls, malformed))

    def take_reply(self) -> None:
        """Once it has come, or the deadline has passed."""
        if not self.pending.done() or self._spent > self._settings.episode_timeout:
            self.trouble = f"ran past episode_timeout={self._settings.episode_timeout:g} seconds"
            return self._end("timeout")
        if isinstance(error := self.pending.exception(), ProtocolError):
            raise error
        if error is not None and self._agent.on_error == "stop":  # left unscored, a bad move would cost nothing
            raise GroupwiseError(
                f"The environment's step raised {described(error)}. It must answer any text that a model can write. "
                "To go on, set on_reward_error to the reward that such a move gets, or to 'unscored'."
            ) from error
        if error is not None:
            self.trouble = f"ended because its environment raised {described(error)}"
            return self._end("error")

        draft, reply, turn = self.draft, self.pending.result(), self._messages[-1]
        self._turns[-1] = replace(
            self._turns[-1], reward=reply.reward, tool_failures=reply.tool_failures, tool_outcomes=reply.tool_outcomes
        )
        if reply.done or len(self._turns) == self._settings.max_turns:
            self._messages += reply.messages
            return self._end(draft.finish_reason if reply.done or draft.finish_reason == "length" else "turns")
        most, dialogue = self._settings.max_new_tokens, self._agent.dialogue
        between = dialogue.between(draft.prompt, turn, draft.token_ids[-1], reply.messages, self._stop_ids, most)
        if between is None:
            self._turns[-1] = replace(self._turns[-1], oversized_reply=_oversized(reply.messages))
        if between is None or len(draft.token_ids) + len(between) >= most:
            return self._end("length")
        self._messages += reply.messages
        draft.start_turn(between)
        draft.waiting = False

    def rollout(self, policy_version: int) -> Rollout:
        rollout, error = self.draft.rollout(policy_version), self.trouble and f"An episode {self.trouble}"
        return replace(rollout, turns=tuple(self._turns), messages=tuple(self._messages), error=error)

    def close(self) -> Future | None:
        """Returns the closing, unless a call that hangs is in its way."""
        hung = not self.pending.done()
        self._worker.cancel()
        closing = self._worker.submit(lambda: self._environment.close() if self._environment else None)
        self._worker.retire()
        return None if hung else closing

    def _reply(self, text: str, calls: Sequence[Message], malformed: bool) -> Reply:
        if malformed:  # as a user's message, since templates refuse a result that follows no call
            told = failure("The tool call is malformed. Write it again, in the format given.").text
            return Reply([{"role": "user", "content": told}], tool_failures=1)
        if not calls and self._environment is not None:
            observation, reward, done = self._environment.step(text)
            return Reply([{"role": "user", "content": observation}] if observation or not done else [], reward, done)
        reply = Reply()
        for call in calls:
            name = call["function"]["name"]
            result = self._agent.toolbox.run(name, call["function"]["arguments"], self._worker)
            reply.messages.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": result.text})
            reply.tool_failures += result.failed
            reply.tool_outcomes += result.outcomes
            reply.done = result.ends_episode
            if reply.done or monotonic() > self.deadline:
                break
        return reply

    def _submit(self, job: Callable[[], Any]) -> None:
        def timed() -> Any:
            try:
                return job()
            finally:
                self._spent += monotonic() - started

        started = monotonic()
        self.deadline = started + self._settings.episode_timeout - self._spent
        self.pending = self._worker.submit(timed)

    def _end(self, reason: FinishReason | None) -> None:
        self._worker.cancel()
        if self.trouble and self._environment is not None and not isinstance(self._agent.on_error, str):
            self._turns[-1] = replace(self._turns[-1], reward=self._agent.on_error)
        self.draft.finish_reason, self.draft.waiting, self.over = reason, False, True


def _oversized(replies: Sequence[Message]) -> str | None:
    """The longest reply in words, unless it is so short that max_new_tokens is to blame."""
    reply = max(replies, key=lambda each: len(each["content"]))
    if len(reply["content"]) < _LONG_REPLY:
        return None
    whose = f"result of the tool {reply['name']!r:.80}" if "name" in reply else "observation of the environment"
    return f"a {len(reply['content']):,}-character {whose}"
