"""Multi-turn episodes, in which tools and an environment reply to the policy's turns.

`EpisodeConfig` holds what a run's episodes share, and `EpisodeRunner` drives one of them.
"""

import math
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any, Protocol

from groupwise.calling import described, own_copy
from groupwise.engine.request import Request
from groupwise.engine.sampling_params import SamplingParams
from groupwise.envs.environment import Environment, ProtocolError
from groupwise.envs.tools import Toolbox, failure
from groupwise.errors import GroupwiseError
from groupwise.event_loop import Worker
from groupwise.types import Episode, FinishReason, Group, Message, Prompt, Rollout, ToolOutcome, Turn, shared_length

_LONG_REPLY = 2000  # characters


class Dialogue(Protocol):
    """The model's chat format, which converts between messages and tokens."""

    def opened(self, prompt: Prompt, observation: str | None) -> Prompt:
        """Returns the prompt with the environment's first observation added, if there is one."""

    def read(self, prompt: Prompt, before: Sequence[int], turn: Sequence[int], text: str) -> tuple[Message, bool]:
        """Parses a turn into a message. Also returns whether it holds a malformed tool call."""

    def between(
        self,
        prompt: Prompt,
        turn: Message,
        last_token: int,
        replies: Sequence[Message],
        stop_ids: Collection[int],
        most: int,
    ) -> list[int] | None:
        """Returns the tokens from the end of one turn to the start of the next, or None if they are `most` or more."""


@dataclass(frozen=True)
class EpisodeConfig:
    """The parts and limits that all of a run's episodes share: the chat format, tools and environment factory."""

    dialogue: Dialogue
    toolbox: Toolbox
    environment: Callable[[], Any] | None
    most_episodes: int  # open at a time
    context_length: int | None
    episode: Callable[..., "EpisodeRunner"] | None = (
        None  # in place of EpisodeRunner, called in the order of the rollouts
    )
    on_error: str | float = "stop"  # when the environment's step raises: as on_reward_error
    row_of: Callable[[Prompt], dict[str, Any]] = lambda prompt: dict(prompt.columns)
    keeps_episodes: bool = False  # in their rollouts, for the rewards
    warned: set[str] = field(default_factory=set)  # the sources of oversized replies that have had their warning


@dataclass(slots=True)
class Reply:
    """The tools' or the environment's response to one turn."""

    messages: list[Message] = field(default_factory=list)
    reward: float | None = None
    done: bool = False
    tool_failures: int = 0
    tool_outcomes: tuple[ToolOutcome, ...] = ()


class EpisodeRunner:
    """One request's multi-turn episode, with its own instance of the environment.

    Users' code runs on the episode's own thread. Everything else here runs on the sampler's.
    """

    _worker_class = Worker

    def __init__(
        self, config: EpisodeConfig, request: Request, settings: SamplingParams, stop_ids: Collection[int]
    ) -> None:
        self._config, self.request, self._settings, self._stop_ids = config, request, settings, stop_ids
        self._worker = self._worker_class()
        self._environment: Environment | None = None
        self._turns: list[Turn] = []
        is_read = config.keeps_episodes or config.toolbox.takes_the_episode
        self._episode = Episode(own_copy(config.row_of(request.prompt)) if is_read else {})
        self._messages: list[Message] = []
        self._spent = 0.0
        self.pending: Future = Future()
        self.deadline = 0.0
        self.over = False
        self.trouble: str | None = None

    def reset(self, seed: int) -> None:
        """Starts creating and resetting the environment on the episode's thread, without waiting."""

        def job() -> str | None:
            if self._config.environment is None:
                return None
            self._environment = Environment(self._config.environment, self._worker, self._config.toolbox.methods)
            self._episode.environment = self._environment.instance
            return self._environment.reset(self.request.prompt, seed)

        self._submit(job)

    def start(self) -> None:
        """Adds the first observation to the request's prompt, once `reset` has finished or timed out.

        A failure here is not the model's doing, so it ends the run.
        """
        source = self.request.prompt.source
        if not self.pending.done():
            raise GroupwiseError(
                f"The environment's reset did not return within episode_timeout={self._settings.episode_timeout:g} "
                f"seconds, for {source}. Check that it can start, or raise that."
            ).caused_by("environment")
        if isinstance(error := self.pending.exception(), GroupwiseError):
            raise error.caused_by("environment")
        if error is not None:
            raise GroupwiseError(f"Starting the environment for {source} raised {described(error)}.").caused_by(
                "environment"
            ) from error
        self.request.prompt = prompt = self._config.dialogue.opened(self.request.prompt, self.pending.result())
        context = self._config.context_length
        if context is not None and len(prompt.token_ids) + self._settings.max_new_tokens > context:
            raise GroupwiseError(
                f"With the environment's first observation, {source} has {len(prompt.token_ids)} tokens, which with "
                f"max_new_tokens exceeds the model's context of {context}. Shorten it, or lower max_new_tokens."
            ).caused_by("environment")

    def send_turn(self) -> None:
        """Passes the finished turn to the tools or the environment. If neither would reply, it ends the episode."""
        request, start = self.request, self.request.turn_start
        tokens, before = request.token_ids[start:], [*request.prompt.token_ids, *request.token_ids[:start]]
        text = request.stop.text(tokens)
        message, malformed = self._config.dialogue.read(request.prompt, before, tokens, text)
        calls = message.get("tool_calls", ())
        self._messages.append(message)
        span = (start, len(request.token_ids))
        self._turns.append(Turn(span, tool_calls=len(calls) + malformed, text=text if calls else None))
        if not calls and not malformed and not (self._environment and self._environment.takes_steps):
            return self._end(request.finish_reason)
        self._submit(lambda: self._reply(text, calls, malformed))

    def take_reply(self) -> None:
        """Appends the reply and starts the next turn, or ends the episode.

        Call it once the reply has arrived or the deadline has passed.
        """
        if not self.pending.done() or self._spent > self._settings.episode_timeout:
            self.trouble = f"ran past episode_timeout={self._settings.episode_timeout:g} seconds"
            return self._end("timeout")
        if isinstance(error := self.pending.exception(), ProtocolError):
            raise error
        if error is not None and self._config.on_error == "stop":  # left unscored, a bad move would cost nothing
            raise GroupwiseError(
                f"The environment's step raised {described(error)}. It must answer any text that a model can write. "
                "To go on, set on_reward_error to the reward that such a move gets, or to 'unscored'."
            ).caused_by("environment") from error
        if error is not None:
            self.trouble = f"ended because its environment raised {described(error)}"
            return self._end("error")

        request, reply, turn = self.request, self.pending.result(), self._messages[-1]
        self._turns[-1] = replace(
            self._turns[-1], reward=reply.reward, tool_failures=reply.tool_failures, tool_outcomes=reply.tool_outcomes
        )
        if reply.done or len(self._turns) == self._settings.max_turns:
            self._messages += reply.messages
            return self._end(request.finish_reason if reply.done or request.finish_reason == "length" else "turns")
        most, dialogue = self._settings.max_new_tokens, self._config.dialogue
        between = dialogue.between(request.prompt, turn, request.token_ids[-1], reply.messages, self._stop_ids, most)
        if between is None:
            self._turns[-1] = replace(self._turns[-1], oversized_reply=_oversized(reply.messages))
        if between is None or len(request.token_ids) + len(between) >= most:
            return self._end("length")
        self._messages += reply.messages
        request.start_turn(between)

    def rollout(self, policy_version: int) -> Rollout:
        rollout, error = self.request.rollout(policy_version), self.trouble and f"An episode {self.trouble}"
        return replace(
            rollout, turns=tuple(self._turns), messages=tuple(self._messages), error=error, episode=self.kept
        )

    @property
    def kept(self) -> Episode | None:
        """What the rewards get as `episode`, if any names it."""
        return self._episode if self._config.keeps_episodes else None

    def close(self) -> Future | None:
        """Starts closing the environment.

        Returns that job's future, or None if it is stuck behind an unfinished call.
        """
        hung = not self.pending.done()
        self._worker.cancel()
        closing = self._worker.submit(lambda: self._environment.close() if self._environment else None)
        self._worker.retire()
        return None if hung else closing

    def _reply(self, text: str, calls: Sequence[Message], malformed: bool) -> Reply:
        """Runs the turn's tool calls, or else the environment's `step`, on the episode's thread."""
        if malformed:  # as a user's message, since templates refuse a result that follows no call
            told = failure("The tool call is malformed. Write it again, in the format given.").text
            return Reply([{"role": "user", "content": told}], tool_failures=1)
        if not calls and self._environment is not None:
            observation, reward, done = self._environment.step(text)
            return Reply([{"role": "user", "content": observation}] if observation or not done else [], reward, done)
        reply = Reply()
        for call in calls:
            name = call["function"]["name"]
            result = self._config.toolbox.run(name, call["function"]["arguments"], self._worker, self._episode)
            reply.messages.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": result.text})
            reply.tool_failures += result.failed
            reply.tool_outcomes += result.outcomes
            reply.done = result.ends_episode
            if reply.done or monotonic() > self.deadline:
                break
        return reply

    def _submit(self, job: Callable[[], Any]) -> None:
        """Starts a job on the episode's thread, and counts its time against `episode_timeout`."""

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
        if self.trouble and self._environment is not None and not isinstance(self._config.on_error, str):
            self._turns[-1] = replace(self._turns[-1], reward=self._config.on_error)
        self.request.finish_reason, self.over = reason, True


def _oversized(replies: Sequence[Message]) -> str | None:
    """Describes the longest reply for a warning. Returns None if it is so short that max_new_tokens is to blame."""
    reply = max(replies, key=lambda each: len(each["content"]))
    if len(reply["content"]) < _LONG_REPLY:
        return None
    whose = f"result of the tool {reply['name']!r:.80}" if "name" in reply else "observation of the environment"
    return f"a {len(reply['content']):,}-character {whose}"


def grouped(row: Prompt, prompts: Sequence[Prompt], rollouts: Sequence[Rollout]) -> Group:
    """Builds a group from rollouts that each started from a prompt of their own.

    The prompts differ if an environment does not follow its seed. The group's prompt is then their common prefix, and
    each rollout starts with the rest of its own.
    """
    if len(starts := {prompt.token_ids for prompt in prompts}) == 1:
        return Group(prompts[0], tuple(rollouts))
    shared = shared_length(min(starts), max(starts))
    with_starts = (_with_rest_of_prompt(shared, *each) for each in zip(prompts, rollouts, strict=True))
    return Group(replace(row, token_ids=prompts[0].token_ids[:shared]), tuple(with_starts))


def _with_rest_of_prompt(shared: int, prompt: Prompt, rollout: Rollout) -> Rollout:
    """Returns the rollout with its first observation prepended: the tokens of `prompt` after the first `shared`."""
    own = prompt.token_ids[shared:]
    return replace(
        rollout,
        token_ids=own + rollout.token_ids,
        logps=(math.nan,) * len(own) + rollout.logps,
        turns=tuple(replace(turn, span=(turn.span[0] + len(own), turn.span[1] + len(own))) for turn in rollout.turns),
        messages=(*prompt.messages[-1:], *rollout.messages),
    )
