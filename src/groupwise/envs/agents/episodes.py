"""A batch of an agent's episodes, whose calls the engine answers together.

Agents run on their own threads or processes, and the endpoint on its own loop. Both only queue events: the trees and
the tokenizer are used on the sampler's thread alone.
"""

import sys
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from threading import Lock
from time import monotonic, process_time
from typing import NamedTuple

from groupwise.calling import described, traceback_of
from groupwise.engine.request import Request
from groupwise.engine.sampling_params import SamplingParams
from groupwise.envs.agents.agent import Running, Start, read_result
from groupwise.envs.agents.calls import Answer, ApiError, Call
from groupwise.envs.agents.command import ProgramFailed
from groupwise.envs.agents.config import AgentConfig
from groupwise.envs.agents.endpoint import ENDED
from groupwise.envs.agents.tree import EpisodeTree
from groupwise.errors import GroupwiseError, warn
from groupwise.redaction import printable, redacted
from groupwise.types import AgentResult, FinishReason, Group, Prompt, Rollout, shared_length

# How long a batch idles in all for agents' next calls, so that they join the same step. Time that the agents spend
# computing in this process is not counted, as the engine could hardly have used it.
_PATIENCE_SECONDS = 0.5
_SECONDS_BETWEEN_LOOKS = 0.05  # at the episodes' clocks
_CLOSING_SECONDS = 10


class _Event(NamedTuple):
    """A call with the future of its answer, or without them the end of an agent."""

    episode: "_Episode"
    call: Call | None = None
    answer: "Future[Answer] | None" = None


class _Ending(NamedTuple):
    text: str = ""
    result: AgentResult | None = None
    failure: FinishReason | None = None
    error: str | None = None


class _Episode:
    """One episode. Its clock runs while none of its calls is waiting."""

    running: Running

    def __init__(self, tree: EpisodeTree, order: int, group: int, events: "SimpleQueue[_Event]") -> None:
        self.tree, self.order, self.group, self._events = tree, order, group, events
        self.key, self.turns = "", 0  # that the engine is writing
        self.ending: _Ending | None = None
        self._lock, self._waiting, self._spent, self._since = Lock(), set[Future](), 0.0, monotonic()

    @property
    def seconds(self) -> float:
        with self._lock:
            return self._spent + (0 if self._waiting else monotonic() - self._since)

    def ask(self, call: Call) -> "Future[Answer]":
        """Queues a call, from the endpoint's thread."""
        (answer := Future[Answer]()).set_running_or_notify_cancel()
        with self._lock:
            if self.ending is not None:
                raise _ended()
            self._spent += 0 if self._waiting else monotonic() - self._since
            self._waiting.add(answer)
        self._events.put(_Event(self, call, answer))
        return answer

    def has_returned(self, _result: Future) -> None:
        self._events.put(_Event(self))

    def reply(self, future: Future, answer: Answer | ApiError) -> bool:
        """Answers a call, and returns whether the agent is now waiting for no other."""
        with self._lock:
            if future not in self._waiting:
                return False
            self._waiting.remove(future)
            self._since, is_free = monotonic(), not self._waiting
        future.set_exception(answer) if isinstance(answer, ApiError) else future.set_result(answer)
        return is_free

    def end(self, ending: _Ending) -> None:
        with self._lock:
            self.ending, waiting = ending, [*self._waiting]
        for future in waiting:
            self.reply(future, _ended())


class AgentEpisodes:
    """The episodes of some groups, for the sampler. The arguments are those of `Episodes`."""

    def __init__(
        self,
        config: AgentConfig,
        groups: Sequence[list[Request]],
        seeds: Sequence[int],
        settings: SamplingParams,
        stop_ids: Collection[int],
        version: int,
        on_finished: Callable[[Prompt, Rollout], None] | None = None,
    ) -> None:
        self._config, self._settings, self._version, self._on_finished = config, settings, version, on_finished
        self._tree_for = partial(EpisodeTree, config, settings=settings, stop_ids=stop_ids)
        self._unopened, self._rows = deque(zip(groups, seeds, strict=True)), [each[0].prompt for each in groups]
        self._groups: list[list[_Episode]] = []
        self._prompts: dict[int, Prompt] = {}  # of the groups in which every episode has begun
        self._rollouts: dict[_Episode, Rollout] = {}
        self._open: set[_Episode] = set()
        self._expected: set[_Episode] = set()  # to call or end soon
        self._in_a_turn: dict[Request, tuple[_Episode, Future]] = {}
        self._events: SimpleQueue[_Event] = SimpleQueue()
        self._closing: list[Future] = []
        self._resources = ExitStack()
        self._patience, self._looked_at = _PATIENCE_SECONDS, monotonic()
        self.rows_at_a_time = min(sum(map(len, groups)), max(config.most_episodes, len(groups[0])))

    @property
    def is_done(self) -> bool:
        return not self._unopened and not self._open

    def ready(self, seconds: float = 0) -> list[Request]:
        """Returns the requests of the calls that have arrived. It waits up to `seconds` for one."""
        self._open_groups()
        requests = []
        for episode, call, answer in sorted(self._arrived(seconds), key=lambda event: event.episode.order):
            if episode.ending is not None:
                continue
            if call is None or answer is None:
                self._end(episode, self._ending_of(episode))
            elif request := self._begun(episode, call, answer):
                requests.append(request)
        if (now := monotonic()) > self._looked_at + _SECONDS_BETWEEN_LOOKS:
            self._looked_at, limit = now, self._settings.episode_timeout
            for episode in [each for each in self._open if each.ending is None and each.seconds > limit]:
                if not episode.running.result.done():
                    self._end(episode, self._failure("timeout", f"ran past episode_timeout={limit:g} seconds"))
        return requests

    def turn_ended(self, request: Request) -> None:
        episode, future = self._in_a_turn.pop(request)
        episode.turns -= 1
        if episode.reply(future, episode.tree.answer(request)):
            self._expected.add(episode)
        self._collect(episode)

    def groups(self) -> list[Group]:
        return [Group(self._prompts[n], tuple(map(self._rollouts.__getitem__, g))) for n, g in enumerate(self._groups)]

    def close(self) -> None:
        """Stops the agents that are still running, and waits a while for their processes to end."""
        with self._resources:
            for episode in [each for each in self._open if each.ending is None]:
                self._stop(episode, _Ending())
            wait(self._closing, _CLOSING_SECONDS)

    def _open_groups(self) -> None:
        config = self._config
        if not self._groups:
            self._resources.enter_context(config.in_use())
        while self._unopened and (
            not self._open or len(self._open) + len(self._unopened[0][0]) <= config.most_episodes
        ):
            (requests, seed), number = self._unopened.popleft(), len(self._groups)
            prompt = self._rows[number]
            self._groups.append([])
            for request in requests:
                episode = _Episode(self._tree_for(request), request.order, number, self._events)
                episode.key = config.endpoint.admit(episode.ask)
                start = Start(config.endpoint.base_url, episode.key, prompt, config.encode.row_of(prompt), seed)
                episode.running = config.agent.start(start)
                self._groups[-1].append(episode)
                self._open.add(episode)
                self._expected.add(episode)
                episode.running.result.add_done_callback(episode.has_returned)

    def _arrived(self, seconds: float) -> list[_Event]:
        """Returns the queued events, after waiting for the episodes that have just begun or been answered."""
        events, expected, began, computed = list[_Event](), self._expected, monotonic(), process_time()
        self._expected, deadline = set(), began + (self._patience if expected else 0)
        with suppress(Empty):
            while True:
                until = max(deadline if expected else 0, 0 if events else began + seconds)
                events.append(self._events.get(timeout=max(until - monotonic(), 0)))
                expected.discard(events[-1].episode)
        idle = min(monotonic(), deadline) - began - (process_time() - computed)
        self._patience -= max(idle, 0)
        return events

    def _begun(self, episode: _Episode, call: Call, answer: Future) -> Request | None:
        try:
            request = episode.tree.begin(call)
        except Exception as error:  # a template can raise anything on what it did not expect
            why = str(error) if isinstance(error, GroupwiseError) else f"The request raised {described(error)}."
            if episode.reply(answer, error if isinstance(error, ApiError) else ApiError(why)):
                self._expected.add(episode)
            return None
        self._in_a_turn[request], episode.turns = (episode, answer), episode.turns + 1
        self._collect(episode)
        return request

    def _ending_of(self, episode: _Episode) -> _Ending:
        result, hint = episode.running.result, ""
        if episode.tree.finish_reason == "length":
            hint = ". Its last call had met a limit on tokens, such as max_new_tokens"
        elif episode.tree.opening is None:
            hint = ". Its client needs the base_url and api_key of its episode"
        if isinstance(error := result.exception(), ProgramFailed):
            return self._failure("error", redacted(str(error)).rstrip(".") + hint, error.output)
        if error is not None:
            return self._failure("error", f"raised {described(error)}{hint}", traceback_of(error))
        if episode.tree.opening is None:
            return self._failure("error", f"made no call that was answered{hint}")
        if result.result() is None and self._config.is_first("no result"):
            warn("The agent returned None, so the rewards get an empty completion. Have it return its answer.")
        try:
            return _Ending(*read_result(result.result(), self._rows[episode.group].columns))
        except (ValueError, RecursionError) as malformed:
            return self._failure("error", f"returned {malformed}")

    def _failure(self, reason: FinishReason, how: str, trace: str = "") -> _Ending:
        error = f"The agent {how.rstrip('.')}"
        if trace and self._config.is_first("traceback"):
            print(*map(printable, redacted(trace).splitlines()), sep="\n", file=sys.stderr, flush=True)
        if self._config.is_first(" ".join(how.partition(":")[0].split()[:2])):
            fate = "Such an episode is scored as an empty answer, and episodes/failed counts it"
            warn(f"{error}. {fate}.", on_any_rank=True)
        return _Ending(failure=reason, error=error)

    def _end(self, episode: _Episode, ending: _Ending) -> None:
        self._stop(episode, ending)
        self._collect(episode)

    def _stop(self, episode: _Episode, ending: _Ending) -> None:
        self._config.endpoint.revoke(episode.key)
        episode.end(ending)
        self._closing += filter(None, [episode.running.stop()])

    def _collect(self, episode: _Episode) -> None:
        """Makes the rollouts that have become final in this episode's group. A turn under way is finished first."""
        if episode.ending is not None and not episode.turns:
            self._open.discard(episode)
        number, members = episode.group, [episode]
        if number not in self._prompts:
            if not all(each.ending or each.tree.opening for each in self._groups[number]):
                return
            members = self._groups[number]
            self._prompts[number] = _shared_prompt(self._rows[number], [each.tree.opening for each in members])
        for each in members:
            if each.ending is not None and each not in self._open:
                text, result, failure, error = each.ending
                rollout = each.tree.rollout(self._prompts[number], self._version)
                ending = {"finish_reason": failure or rollout.finish_reason, "result": result or AgentResult()}
                self._rollouts[each] = rollout = replace(rollout, text=text, error=error, **ending)  # type: ignore[arg-type]
                if self._on_finished:
                    self._on_finished(self._prompts[number], rollout)


def _shared_prompt(row: Prompt, openings: Sequence[Prompt | None]) -> Prompt:
    """Returns a group's prompt: the tokens and messages with which all of its episodes' first calls begin."""
    if not (prompts := [each for each in openings if each is not None]):
        return row
    first = prompts[0]
    tokens = min(shared_length(first.token_ids, each.token_ids) for each in prompts)
    messages = min(shared_length(first.messages, each.messages) for each in prompts)
    asked = (each["content"] for each in reversed(first.messages[:messages]) if each["role"] == "user")
    content = row.content or next(asked, "")  # for the rewards, if the row has no prompt
    return replace(first, content=content, token_ids=first.token_ids[:tokens], messages=first.messages[:messages])


def _ended() -> ApiError:
    return ApiError(ENDED, "invalid_api_key", status=401)
