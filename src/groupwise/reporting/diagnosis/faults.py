"""The table of training faults, and their detection during or after a run. docs/troubleshooting.md describes each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from groupwise.errors import warn
from groupwise.reporting.diagnosis import signal as signal
from groupwise.reporting.diagnosis import trends as trends
from groupwise.reporting.diagnosis.comparison import Evaluation
from groupwise.reporting.diagnosis.evidence import GAP, Evidence, uses_vllm
from groupwise.reporting.diagnosis.verdict import Verdict, verdict_of

Metrics = Mapping[str, Any]

# Limits on the mean sampler-trainer gap in a token's log-prob: several times what rounding causes.
FLOAT32_GAP, HALF_PRECISION_GAP = 0.005, 0.1


@dataclass(frozen=True, slots=True)
class Finding:
    """A fault that was detected in a run."""

    fault: str
    step: int  # after which it was first found
    message: str
    passed: bool = False  # it has not held for a while


@dataclass(frozen=True, slots=True)
class Fault:
    """A kind of training failure. Its `rule` returns a message while the fault holds, and otherwise None."""

    title: str
    metric: str  # the curve that shows it
    rule: Callable[[Evidence], str | None]
    causes: tuple[str, ...] = ()  # while one of these holds, this is only its consequence


FAULTS = {
    "sampler_apart": Fault("Sampler and trainer are apart", GAP, signal.sampler_apart),
    "muted": Fault("The sampler correction mutes the batch", GAP, signal.muted, ("sampler_apart",)),
    "weights_still": Fault("The weights are not moving", "weight_change", signal.weights_still),
    "clipped": Fault("Most tokens are clipped", "pg_clipfrac", signal.clipped),
    "length_runaway": Fault("Length is running away", "completions/mean_length", trends.length_runaway),
    "entropy_collapse": Fault("Entropy has collapsed", "entropy", trends.entropy_collapse, ("length_runaway",)),
    "truncated": Fault(
        "Completions are cut off", "completions/clipped_ratio", signal.truncated, ("length_runaway", "entropy_collapse")
    ),
    "constant_reward": Fault("A reward is constant", "reward", signal.constant_reward, ("truncated",)),
    "tied": Fault(
        "All groups are tied", "frac_reward_zero_std", signal.tied, ("truncated", "constant_reward", "entropy_collapse")
    ),
    "held_out_flat": Fault("The held-out reward is flat", "reward", trends.held_out_flat),
    "branching": Fault("Most calls start a branch", "episodes/branching_ratio", signal.branching),
}


def diagnose(history: Iterable[Metrics], recipe: Mapping[str, Any]) -> list[Finding]:
    """Returns the findings that a `Monitor` gave during the run, in order.

    `history` and `recipe` are as stored in metrics.jsonl and run.json.
    """
    evidence, first, last_held = Evidence(recipe, _largest_gap(recipe)), dict[str, Finding](), dict[str, int]()
    for metrics in history:
        evidence.add(metrics)
        if _is_due(evidence):
            holding = _holding(evidence)
            first |= {each.fault: each for each in _causes(holding) if each.fault not in first}
            last_held |= dict.fromkeys(holding, evidence.step)
    lately = evidence.step - max(evidence.steps_taken // 10, 5)  # near its threshold a fault comes and goes
    return [replace(each, passed=last_held[fault] <= lately) for fault, each in first.items()]


class Monitor:
    """A watcher of a live run, which warns of each fault once.

    `largest_gap` is the largest sampler-trainer log-prob gap that rounding can explain. None accepts any gap.
    """

    def __init__(
        self,
        recipe: Mapping[str, Any],
        largest_gap: float | Literal["by recipe"] | None = "by recipe",
        reworded: Callable[[str], str] = str,
    ) -> None:
        self._evidence = Evidence(recipe, _largest_gap(recipe) if isinstance(largest_gap, str) else largest_gap)
        self._reworded = reworded
        self._read, self._said = 0, set[str]()

    def set_objective(self, options: Mapping[str, Any]) -> None:
        self._evidence.objective = options

    def check(self, history: Sequence[Metrics]) -> None:
        """Reads the new metrics after a step, and warns of new faults. A resumed run repeats only those that hold."""
        self._catch_up(history)
        for finding in _causes(_holding(self._evidence)) if _is_due(self._evidence) else ():
            if finding.fault not in self._said:
                self._said.add(finding.fault)
                warn(self._reworded(finding.message))

    def verdict(self, history: Sequence[Metrics], evaluations: Iterable[Evaluation]) -> Verdict:
        """Returns whether the run has improved the model so far."""
        self._catch_up(history)
        return verdict_of(self._evidence, evaluations)

    def _catch_up(self, history: Sequence[Metrics]) -> None:
        for metrics in history[self._read :]:
            self._evidence.add(metrics)
        self._read = len(history)


def _holding(evidence: Evidence) -> dict[str, Finding]:
    messages = {name: fault.rule(evidence) for name, fault in FAULTS.items()}
    return {name: Finding(name, evidence.step, message) for name, message in messages.items() if message}


def _causes(holding: Mapping[str, Finding]) -> list[Finding]:
    return [each for name, each in holding.items() if holding.keys().isdisjoint(FAULTS[name].causes)]


def _is_due(evidence: Evidence) -> bool:
    """Returns whether to run the rules now: every step at first, then every 2% of the run so far.

    Checks are at most 100 steps apart. Fewer checks cost less, and give noise fewer chances.
    """
    taken = evidence.steps_taken
    return taken % min(max(taken // 50, 1), 100) == 0 or evidence.step == evidence.config["steps"]


def _largest_gap(recipe: Mapping[str, Any]) -> float | None:
    """Returns the sampler-trainer log-prob gap that rounding can explain, or None if any gap is to be expected.

    If the recipe leaves the precision open, half precision's larger gap is allowed.
    """
    config = recipe["config"]
    served = uses_vllm(config)
    filtered = config["top_k"] or config["min_p"] or config["top_p"] != 1 or config["repetition_penalty"] != 1
    if recipe.get("conversations") or config.get("max_staleness") or (served and filtered):
        return None
    exact = config.get("bf16") is False or (config.get("bf16") is None and config["device"] == "cpu")
    is_halved = config.get("dtype") == "bfloat16" or recipe["objective"].get("sampler_correction_mode")
    return FLOAT32_GAP if exact and not (served or is_halved) else HALF_PRECISION_GAP
