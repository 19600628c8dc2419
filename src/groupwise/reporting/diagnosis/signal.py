"""Diagnosis rules for faults that leave a step with no learning signal, or keep its update from the weights."""

import numpy as np

from groupwise.reporting.diagnosis.evidence import GAP, SURVIVING, Curve, Evidence, uses_vllm
from groupwise.reporting.diagnosis.trends import is_solved

# If a fifth of all groups have a signal, 32 tie in a row once in 1,000 runs. Later windows are many, so need more.
_GROUPS_AT_THE_START, _GROUPS_LATER = 32, 200
_FLOAT32_RESOLUTION = 1e-7
_STEPS_UNMOVED = 5


def truncated(run: Evidence) -> str | None:
    """Detects that nearly all completions are cut off and teach nothing.

    Unless it is masked, a truncated completion can still teach, as when the task is to continue a text.
    """
    cut, config = run["completions/clipped_ratio"], run.config
    limits = f"max_new_tokens={config['max_new_tokens']}" + " or max_turn_tokens" * bool(config.get("max_turn_tokens"))
    recent = cut[-max(run.batches(_GROUPS_AT_THE_START), 3) :]
    if not len(cut) or recent.mean < 0.9:
        return None
    episodes = config["prompts_per_batch"] * config["group_size"]
    if run["episodes/oversized_replies"][-len(recent) :].values.sum() > episodes * len(recent) / 2:
        return (
            f"Most episodes of {recent.when} ended at a reply that is longer than a whole episode may be: have the "
            "tool or environment return less."
        )
    evidence = f"{recent.mean:.0%} of the completions of {recent.when} were cut off at {limits}"
    if not run.objective["mask_truncated_completions"]:
        if _tied_stretch(run) is None:
            return None
        return f"{evidence} and their groups were tied: raise max_new_tokens, or check the reward."
    if run.is_enough(cut, 8) if cut.mean == 1 else len(cut) >= max(run.batches(_GROUPS_AT_THE_START), 3):
        return (
            f"{evidence} and masked, so they teach nothing: raise max_new_tokens, or set the objective's "
            "mask_truncated_completions to False."
        )
    return None


def branching(run: Evidence) -> str | None:
    """Detects an agent that rewrites its history, so that its calls share little of their contexts."""
    recent = run["episodes/branching_ratio"][-run.batches(_GROUPS_AT_THE_START) :]
    if not len(recent) or recent.mean <= 0.5:
        return None
    return (
        f"{recent.mean:.0%} of the agent's later calls in {recent.when} started a branch. That is trained exactly, but "
        "more slowly: unless it summarises or calls sub-agents on purpose, have it send back each answer and its tools "
        "unchanged, and only append to its messages."
    )


def constant_reward(run: Evidence) -> str | None:
    """Detects a reward that never varies. One of several may be out of reach at first, so it is given longer."""
    constant = [name for name in run.rewards if _is_constant(run, name)]
    if not constant or run.only_logs_rewards:
        return None
    curve, all_of_them = run[f"rewards/{constant[0]}/mean"], len(constant) == len(run.rewards)
    if not (run.is_enough(curve, _GROUPS_AT_THE_START) if all_of_them else len(curve) >= run.batches(_GROUPS_LATER)):
        return None
    gave = " and ".join(f"{name!r} gave {run[f'rewards/{name}/mean'].values[0]:g}" for name in constant)
    fix = "use data on which some pass and some fail" if all_of_them else "remove it unless it is only a guard"
    return (
        f"Reward {gave} to every completion of {curve.when}, which teaches nothing: try the function on a few of "
        f"those completions, and if it is right, {fix}."
    )


def tied(run: Evidence) -> str | None:
    """Detects that nearly every group has equal rewards, and so no advantage."""
    if (stretch := _tied_stretch(run)) is None:
        return None
    if run.stored:
        return (
            f"In {stretch.mean:.0%} of the groups of {stretch.when} all conversations have the same reward, so they "
            "teach nothing: store better and worse answers to each prompt, or remove the rewards for supervised steps."
        )
    config = run.config
    rounds = config.get("resample_rounds")
    replaced = f" even after resample_rounds={rounds}" * bool(rounds)
    fix = "use a reward with partial credit"
    if run["tied"].mean < 0.98:  # they were not at first, and one large step can do that
        fix = f"lower learning_rate={config['learning_rate']:g}"
    return (
        f"In {stretch.mean:.0%} of the groups of {stretch.when} all completions got the same reward{replaced}, so "
        f"they teach nothing: raise group_size={config['group_size']} or temperature={config['temperature']:g}, or "
        f"{fix}."
    )


def clipped(run: Evidence) -> str | None:
    """Detects that most tokens are clipped in the off-policy updates on a batch."""
    config = run.config
    recent = run["pg_clipfrac"][-max(12, 3 * config["steps_per_generation"] * config["num_iterations"]) :]
    if len(recent) < 12 or recent.mean - 3 * recent.error <= 0.5:
        return None
    reuse = "num_iterations" if config["num_iterations"] > 1 else "steps_per_generation"
    return (
        f"After each batch's first update, {recent.mean:.0%} of the tokens of {recent.when} were clipped and gave no "
        f"gradient: lower learning_rate={config['learning_rate']:g} or {reuse}={config[reuse]}, or widen the "
        "objective's clipping range."
    )


def sampler_apart(run: Evidence) -> str | None:
    """Detects a gap between the sampler's and the trainer's log-probs that rounding cannot explain."""
    recent = run[GAP][-3:]
    if run.largest_gap is None or not len(recent) or (gap := np.median(recent.values)) <= run.largest_gap:
        return None
    muting = ", and the sampler correction mutes most of the batch" * bool(muted(run))
    fix = "check that both run the same model, unquantised"
    if not uses_vllm(run.config):
        fix = "set bf16 and torch_compile to False, and check that nothing changes the model between the two"
    return (
        f"The sampler's log-probs in {recent.when} are {gap:.2g} a token from the trainer's, which is more than "
        f"rounding{muting}: {fix}."
    )


def muted(run: Evidence) -> str | None:
    """Detects that the sampler's importance weights remove most of the batch."""
    recent = run[SURVIVING][-3:]
    if not len(recent) or (left := np.median(recent.values)) >= 0.5:
        return None
    return (
        f"The sampler correction mutes most of the batch, leaving {left:.1%} of the weight in {recent.when}: use "
        "sampler_correction_mode='token_truncate', no repetition_penalty, or a lower max_staleness."
    )


def weights_still(run: Evidence) -> str | None:
    """Detects non-finite gradients, or updates too small for float32.

    The largest change of the run counts, since a schedule may end at a learning rate of 0.
    """
    rate, finite, change = run.config["learning_rate"], run["finite"][-_STEPS_UNMOVED:], run["weight_change"]
    if len(finite) == _STEPS_UNMOVED and not finite.mean:
        return (
            f"The gradient was not finite in {finite.when}, so the weights were left alone: lower "
            f"learning_rate={rate:g}, set bf16 to False, and check any surrogate of your own."
        )
    if len(change) < _STEPS_UNMOVED or (largest := change.values.max()) >= _FLOAT32_RESOLUTION:
        return None
    moved = f" by more than {largest:.1g} of their size, which float32 rounds away" if largest else ""
    return (
        f"There was a gradient in {change.when}, but no step changed the weights{moved}: raise learning_rate={rate:g}."
    )


def _is_constant(run: Evidence, name: str) -> bool:
    means, spreads = run[f"rewards/{name}/mean"].values, run[f"rewards/{name}/std"].values
    if not len(means) or not len(spreads) or run.config["group_size"] == 1:
        return False
    return bool(max(np.ptp(means), spreads.max()) <= 1e-12 * abs(means[0]))  # a sum of equal values rounds


def _tied_stretch(run: Evidence) -> Curve | None:
    """Returns the stretch of steps in which nearly all groups tied, or None.

    Ties do not count once the task is solved, or under a user's own estimator, which may find a signal in them.
    """
    shares = run["tied"]
    if not len(shares) or run.objective["advantage_estimator"] != "group_relative":
        return None
    if shares.mean == 1:
        return shares if run.is_enough(shares, _GROUPS_AT_THE_START) else None
    recent = shares[-(needed := max(run.batches(_GROUPS_LATER), 5)) :]
    return recent if len(recent) == needed and recent.mean >= 0.98 and not is_solved(run) else None
