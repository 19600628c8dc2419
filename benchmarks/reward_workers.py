"""512 reward calls of 0.5 s on 32 workers, with and without some that hang: python -m benchmarks.reward_workers."""

import time
import warnings
from statistics import median

import psutil

from groupwise.rewards.scoring import Scorer, TrainerState
from tests.rewards.untrusted import five_way_join, groups_of

_CALLS, _WORKERS, _SECONDS, _LIMIT, _REPEATS = 512, 32, 0.5, 2, 3


def slow(completion: str) -> float:
    if completion == "hang":
        five_way_join()
    time.sleep(_SECONDS)
    return 1


def _timed(scorer: Scorer, texts: list[str]) -> float:
    start = time.perf_counter()
    scores = scorer(groups_of(*texts), TrainerState(0, 1))
    assert scores.by_reward["slow"] == [float(text != "hang") for text in texts]
    return time.perf_counter() - start


def main() -> None:
    warnings.simplefilter("ignore")
    scorer = Scorer(slow, workers=_WORKERS, timeout=_LIMIT, on_error=0.0)
    cases = {"none hangs": ["fine"] * _CALLS, "one in 32 hangs": [*["fine"] * 31, "hang"] * (_CALLS // 32)}
    with scorer.in_use():
        print(f"starting, with one call each: {_timed(scorer, ['fine'] * _WORKERS):.1f} s")
        for name, texts in cases.items():
            seconds = []
            for _ in range(_REPEATS):
                _timed(scorer, ["fine"] * 4 * _WORKERS)  # until every worker has started
                seconds.append(_timed(scorer, texts))
            print(f"{name}: {median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})")
    print("still running:", [" ".join(each.cmdline())[-90:] for each in psutil.Process().children(recursive=True)])


if __name__ == "__main__":
    main()
