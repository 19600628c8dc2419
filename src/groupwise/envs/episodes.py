"""A batch of episodes, each of which goes at its own pace beside the engine."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic

from groupwise.calling import described
from groupwise.engine.request import Request
from groupwise.engine.sampling_params import SamplingParams
from groupwise.envs.episode import EpisodeConfig, EpisodeRunner, grouped
from groupwise.errors import warn
from groupwise.types import Episode, Group, Prompt, Rollout

# In all, a batch waits this long for replies while other episodes could go on. Quick tools then join the next step, so
# that their timing does not change what is computed together, nor with that the rounding.
_PATIENCE_SECONDS = 0.5
_SECONDS_BETWEEN_LOOKS = 0.05  # at deadlines
_CLOSING_SECONDS = 10


class Episodes:
    """The episodes of some groups of requests, for the sampler. At most `config.most_episodes` are open at a time.

    `seeds` has one for each group's environments. `on_finished` gets each episode as it ends.
    """

    def __init__(
        self,
        config: EpisodeConfig,
        groups: Sequence[list[Request]],
        seeds: Sequence[int],
        settings: SamplingParams,
        stop_ids: Collection[int],
        version: int,
        on_finished: Callable[[Prompt, Rollout], None] | None = None,
    ) -> None:
        self._config, self._settings, self._stop_ids, self._version = config, settings, stop_ids, version
        self._groups, self._rows, self._on_finished = groups, [each[0].prompt for each in groups], on_finished
        self._unopened = deque(zip(groups, seeds, strict=True))
        self._episodes: dict[Request, EpisodeRunner] = {}
        self._open: set[EpisodeRunner] = set()
        self._resetting: list[list[EpisodeRunner]] = []
        self._waiting: set[EpisodeRunner] = set()  # for a reply
        self._closing: dict[Future, float] = {}  # with their deadlines
        self._submitted: list[Future] = []  # since `ready` was last called
        self._arrived: SimpleQueue[EpisodeRunner | None] = SimpleQueue()
        self._has_one_prompt: set[Request] = set()  # for its whole group, so that its rollout is final
        self._patience, self._looked_at = _PATIENCE_SECONDS, monotonic()
        self.rows_at_a_time = min(sum(map(len, groups)), max(config.most_episodes, len(groups[0])))

    @property
    def is_done(self) -> bool:
        return not self._unopened and not self._open

    def ready(self, seconds: float = 0) -> list[Request]:
        """Returns the requests that can begin a turn. It waits up to `seconds` for something to happen."""
        self._open_groups()
        if self._submitted and self._patience > 0:
            began = monotonic()
            wait(self._submitted, self._patience)
            self._patience -= monotonic() - began
        arrived = {each for each in self._waiting if each.pending.done()} if self._submitted else set()
        self._submitted.clear()
        with suppress(Empty):
            while True:
                arrived.add(self._arrived.get(timeout=seconds))  # type: ignore[arg-type]
                seconds = 0
        if (now := monotonic()) > self._looked_at + _SECONDS_BETWEEN_LOOKS:
            self._looked_at = now
            arrived |= {episode for episode in self._waiting if now >= episode.deadline}
        requests = self._started()
        for episode in sorted(arrived & self._waiting, key=lambda episode: episode.request.order):
            if episode.pending.done() or now >= episode.deadline:  # its turn before may have been what arrived
                self._waiting.remove(episode)
                episode.take_reply()
                if episode.over:
                    self._end(episode)
                else:
                    requests.append(episode.request)
        return requests

    def turn_ended(self, request: Request) -> None:
        """Sends the turn to the tools or the environment, or ends the episode."""
        (episode := self._episodes[request]).send_turn()
        if episode.over:
            self._end(episode)
        else:
            self._waiting.add(episode)
            self._watch(episode)

    def episode_of(self, request: Request) -> Episode | None:
        return self._episodes[request].kept

    def groups(self) -> list[Group]:
        """Returns the finished episodes as groups of rollouts, and warns of failures and oversized replies."""
        config = self._config
        if troubles := [episode.trouble for episode in self._episodes.values() if episode.trouble]:
            is_scored = config.environment is not None and not isinstance(config.on_error, str)
            fate = "get on_reward_error for that move" if is_scored else "are left unscored"
            warn(f"An episode {troubles[0]}. Such episodes {fate}, and episodes/failed counts them.", on_any_rank=True)
        groups = []
        for row, requests in zip(self._rows, self._groups, strict=True):
            rollouts = [self._episodes[request].rollout(self._version) for request in requests]
            groups.append(grouped(row, [request.prompt for request in requests], rollouts))
        if oversized := [each.oversized_reply for g in groups for each in g.rollouts if each.oversized_reply]:
            _warn_once(config.warned, oversized[0])
        return groups

    def close(self) -> None:
        """Closes the environments that are still open, and waits a while for all to have closed."""
        for episode in [*self._open]:
            self._close(episode)
        wait(self._closing, _CLOSING_SECONDS)
        self._forget_the_closed()

    def _open_groups(self) -> None:
        """Starts resetting the next groups' environments, as far as there is room for them."""
        if self._unopened:
            self._forget_the_closed()
        while self._unopened:
            requests, seed = self._unopened[0]
            if (count := len(self._open) + len(self._closing)) and count + len(requests) > self._config.most_episodes:
                return
            self._unopened.popleft()
            self._resetting.append([])
            for request in requests:
                make = self._config.episode or EpisodeRunner
                self._episodes[request] = episode = make(self._config, request, self._settings, self._stop_ids)
                self._open.add(episode)
                self._resetting[-1].append(episode)
                episode.reset(seed)
                self._watch(episode)

    def _started(self) -> list[Request]:
        """Returns the requests of each group whose resets have all returned. Together, they share a prefill."""
        started = []
        for group in [*self._resetting]:
            if all(episode.pending.done() or monotonic() >= episode.deadline for episode in group):
                self._resetting.remove(group)
                for episode in group:
                    episode.start()
                started += (requests := [episode.request for episode in group])
                if len({request.prompt.token_ids for request in requests}) == 1:
                    self._has_one_prompt.update(requests)
        return started

    def _watch(self, episode: EpisodeRunner) -> None:
        self._submitted.append(episode.pending)
        episode.pending.add_done_callback(lambda _: self._arrived.put(episode))

    def _end(self, episode: EpisodeRunner) -> None:
        self._close(episode)
        if self._on_finished and episode.request in self._has_one_prompt:
            self._on_finished(episode.request.prompt, episode.rollout(self._version))

    def _close(self, episode: EpisodeRunner) -> None:
        self._open.remove(episode)
        if (closing := episode.close()) is not None:
            self._closing[closing] = monotonic() + _CLOSING_SECONDS
            closing.add_done_callback(lambda _: self._arrived.put(None))
            self._submitted += [closing] * bool(self._unopened)

    def _forget_the_closed(self) -> None:
        for closing, deadline in [*self._closing.items()]:
            if closing.done() or monotonic() > deadline:
                del self._closing[closing]
                if closing.done() and (error := closing.exception()) is not None:
                    warn(f"Closing an environment raised {described(error)}.", on_any_rank=True)


def _warn_once(warned: set[str], reply: str) -> None:
    if (whose := reply.partition("-character")[2]) not in warned:
        warned.add(whose)
        warn(
            f"An episode ended early, since {reply} is longer than a whole episode may be. Have it return less. "
            "episodes/oversized_replies counts such episodes.",
            on_any_rank=True,
        )
