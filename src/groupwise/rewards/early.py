"""Reward calls that were started during sampling, kept until their rollouts are scored."""

from collections.abc import Hashable
from concurrent.futures import Future
from threading import Lock

from groupwise.types import Prompt, Rollout


class EarlyCalls:
    """The futures of started calls. A rollout is known by its content, since it is copied on its way to be scored."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, list[tuple[int, Future]]] = {}  # each with the step at which it was sampled
        self._lock = Lock()  # a batch may be sampled ahead on another thread

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(self, name: str, prompt: Prompt, rollout: Rollout, step: int, future: Future) -> None:
        with self._lock:
            self._calls.setdefault(_key(name, prompt, rollout), []).append((step, future))

    def take(self, name: str, prompt: Prompt, rollout: Rollout, step: int | None) -> Future | None:
        """Returns the call of that reward on that rollout, if there is one. With `step`, it must be of that step."""
        with self._lock:
            if (calls := self._calls.get(key := _key(name, prompt, rollout))) is None:
                return None
            started, future = calls.pop(0)
            if not calls:
                del self._calls[key]
        if step in (None, started):
            return future
        future.cancel()
        return None

    def cancel(self, before: float) -> None:
        """Cancels the calls that were started before that step."""
        with self._lock:
            old = [future for calls in self._calls.values() for step, future in calls if step < before]
            kept = {key: [each for each in calls if each[0] >= before] for key, calls in self._calls.items()}
            self._calls = {key: calls for key, calls in kept.items() if calls}
        for future in old:
            future.cancel()


def _key(name: str, prompt: Prompt, rollout: Rollout) -> Hashable:
    row = prompt.source, id(prompt.columns), prompt.token_ids
    return name, row, id(rollout.result), rollout.token_ids, rollout.text, rollout.finish_reason, repr(rollout.messages)
