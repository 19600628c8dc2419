"""Checks the rows, groups and numbers that a user's loop gives the trainer, and collects them for the learner."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from torch import Tensor

from groupwise.engine.sampling_params import SamplingParams
from groupwise.errors import GroupwiseError, quoted, warn
from groupwise.learner.batch import Batch
from groupwise.rollout.metrics import reward_metrics
from groupwise.rollout.task import Task
from groupwise.runtime.distributed import Ranks
from groupwise.trainer.run import Run
from groupwise.types import FORCED, Collected, Example, Group, Metrics, Prompt, Rollout, Scores, Share, rollouts_of

_OWN_SCORE = "score"  # the name of a user's own numbers in rollouts.jsonl


def prompts_of(rows: Any, task: Task, params: SamplingParams, ranks: Ranks) -> tuple[list[Prompt], Share | None]:
    """Returns a prompt for each row, in order. `rows` is anything that the Trainer takes as data, or prompts.

    Prompts are this rank's own, and come with their places among all. Rows are yet to be shared out.
    """
    too_long, share = list[Prompt](), None
    are_prompts = isinstance(rows, list | tuple) and all(isinstance(row, Prompt) for row in rows)
    counts = ranks.gather(len(rows) if are_prompts else None)
    if None not in counts and any(counts):
        if task.episodes is not None and task.episodes.environment is not None:
            raise GroupwiseError("These prompts hold their environment's first observation. Give sample the rows.")
        prompts, limit = [_checked_prompt(row, task) for row in rows], task.longest_prompt(params)
        too_long += (prompt for prompt in prompts if limit is not None and len(prompt.token_ids) > limit)
        _refuse_copies("prompts", [(prompt.order, hash(prompt.token_ids)) for prompt in prompts], ranks)
        share = ranks.share([prompt.order for prompt in prompts], [1] * len(prompts))
    else:
        prompts = list(task.feed(rows, params, False, scored=False).one_pass(too_long))
    if too_long:
        raise GroupwiseError(
            f"{too_long[0].source} has {len(too_long[0].token_ids):,} tokens, and a prompt may have "
            f"{task.longest_prompt(params):,}. Leave it out, raise max_prompt_length, or lower max_new_tokens."
        )
    return prompts, share


def checked_groups(given: Any, task: Task, ranks: Ranks) -> list[Group]:
    """Returns the groups that have a rollout. They must be this tokenizer's, and on no other rank."""
    groups = list(given) if isinstance(given, Iterable) else None
    if groups is None or not all(isinstance(group, Group) for group in groups):
        stray = given if groups is None else next(g for g in groups if not isinstance(g, Group))
        found = f"{'one' if groups is None else 'a list of'} {type(stray).__name__}"
        raise GroupwiseError(f"groups must be a list of gw.Group, as sample returns, not {found}.")
    for group in groups:
        is_a_list = isinstance(group.rollouts, Sequence) and all(isinstance(r, Rollout) for r in group.rollouts)
        if not isinstance(group.prompt, Prompt) or not is_a_list:
            raise GroupwiseError("A Group takes a prompt and a list of rollouts: gw.Group(group.prompt, [rollout]).")
        source = _checked_prompt(group.prompt, task).source
        for rollout in group.rollouts:
            task.check_tokens(f"A rollout of {source}", rollout.token_ids)
            if not 0 < len(rollout.token_ids) == len(rollout.logps) >= rollout.written[-1][1]:
                raise GroupwiseError(
                    f"A rollout of {source} has {len(rollout.token_ids)} token_ids and {len(rollout.logps)} logps, "
                    "or turns that they do not cover. To train on edited text, use prepare(conversations=...)."
                )
    groups = [group for group in groups if group.rollouts]
    if ranks.size > 1:
        _refuse_copies("groups", [(g.prompt.order, hash(tuple(g.rollouts[0].token_ids))) for g in groups], ranks)
    return groups


def _refuse_copies(name: str, keys: Sequence[Hashable], ranks: Ranks) -> None:
    by_rank = ranks.gather(set(keys))
    if len(set().union(*by_rank)) < sum(map(len, by_rank)):
        raise GroupwiseError(
            f"Several ranks hold the same {name}, which would count once for each. Every rank must give only its own, "
            "as sample returned them there."
        )


def checked_batch(batch: Any) -> Batch:
    if not isinstance(batch, Batch):
        raise GroupwiseError(
            f"This takes the batch that prepare(groups, scores) returns, not a {type(batch).__name__}."
        )
    return batch


def collected_from(given: Any, scores: Any, advantages: Any, recent: Sequence[Scores], run: Run) -> Collected:
    """Collects the arguments of `prepare`. `recent` are the results of the last calls of `score`.

    The metrics cover all that was scored together with these groups, since those that a loop keeps would hide how the
    policy is doing.
    """
    ranks, groups = run.ranks, checked_groups(given, run.task, run.ranks)
    if not (share := ranks.share_of_rollouts(groups)).total:
        raise GroupwiseError("There is no rollout to prepare. If your loop has dropped them all, skip the step.")
    if scores is None and advantages is None and run.learner.objective.teacher_coef:
        advantages = [0.0] * len(rollouts_of(groups))
    if (scores is None) == (advantages is None):
        raise GroupwiseError("Give prepare either scores, from which it computes advantages, or advantages=...")
    if isinstance(scores, Scores) and not isinstance(scores.by_reward, Mapping):
        raise GroupwiseError("Scores come from trainer.score. Give prepare numbers of your own as a plain list.")
    objective, examples = run.learner.objective, run.task.examples(groups)
    whole = scores if isinstance(scores, Scores) else _scored_together(groups, recent, ranks)
    own, metrics, of_the_whole = Scores({}, groups=groups), Metrics(), share
    if whole is not None:
        whole = replace(whole, weights=objective.reward_weights, groups=whole.groups or groups)
        own, of_the_whole = _scores_of(groups, whole), ranks.share_of_rollouts(whole.groups)
        metrics = reward_metrics(whole, of_the_whole)

    if advantages is not None:
        _refuse_options_of_scores(run, "advantages", ["use_kl_in_reward"])
        advantages = _advantages(advantages, rollouts_of(groups), examples)
        metrics.pop("frac_reward_zero_std", None)  # ties cost these advantages nothing
    elif not isinstance(scores, Scores):
        _refuse_options_of_scores(run, "a list of scores", ["per_turn_advantages"])
        own = replace(own, by_reward={_OWN_SCORE: _numbers(scores, len(examples))}, weights=None)
        totals = reward_metrics(own, share)
        metrics |= {name: value for name, value in totals.items() if not name.startswith("rewards/")}
    if objective.teacher_coef:
        metrics.pop("frac_reward_zero_std", None)  # a tied group learns from the teacher
    is_relative = advantages is None and objective.advantage_estimator == "group_relative"
    if is_relative and len(set(share.group_ids)) == share.total:
        raise GroupwiseError(
            "Every group has one rollout, which is its own baseline, so every advantage would be 0. To train on "
            "chosen rollouts, give prepare advantages=[1, ...] in place of scores."
        )
    if run.config.steps_per_generation > 1 and list(share.places) != sorted(share.places):
        warn(
            "Several ranks cut minibatches from the groups in the order in which they were sampled, and not in yours. "
            "To choose the minibatches, prepare each by itself.",
            on_any_rank=True,
        )
    metrics |= run.worker.metrics(whole or own, of_the_whole) | _staleness(groups, run)
    temperature = _temperature(rollouts_of(groups), ranks)
    examples = list(map(_without_greedy_logps, examples, rollouts_of(groups)))
    return Collected(examples, share, own, metrics, advantages, temperature)


def every_token_of(groups: Sequence[Group], ranks: Ranks) -> Iterable[tuple[list[int], Collected]]:
    """Yields, for each temperature, the numbers of its rollouts and those as rows in which every token is scored."""
    rows = [(number, g.prompt, rollout) for number, g in enumerate(groups) for rollout in g.rollouts]
    for temperature in _temperatures(rollouts_of(groups), ranks):
        places = [place for place, (_, _, rollout) in enumerate(rows) if rollout.temperature == temperature]
        examples = [_whole_example(*rows[place][1:]) for place in places]
        share = Share.whole([rows[place][0] for place in places])  # nothing of these spans the ranks
        yield places, Collected(examples, share, Scores({}), temperature=temperature)


def checked_values(values: Mapping[str, Any]) -> Metrics:
    """Returns the arguments of `log` as floats."""
    plain = {name: _plain(value) for name, value in values.items()}
    for name, value in plain.items():
        if not isinstance(value, Real):
            raise GroupwiseError(f"log takes numbers, and {name} is {quoted(value)}. Give one number for the step.")
    return {str(name): float(value) for name, value in plain.items()}


def _checked_prompt(prompt: Prompt, task: Task) -> Prompt:
    if prompt.vocabulary not in (None, task.vocabulary_checksum):
        raise GroupwiseError(
            f"{prompt.source} was sampled with another tokenizer, so its token ids mean other text to this model. "
            "Sample with this trainer, or give the text to prepare(conversations=...)."
        )
    task.check_tokens(prompt.source, prompt.token_ids)
    return prompt


def _scored_together(groups: Sequence[Group], recent: Sequence[Scores], ranks: Ranks) -> Scores | None:
    """Joins the calls of `score` that the ranks' rollouts came from, if all came from one."""
    lacking, calls = set(map(id, rollouts_of(groups))), set[int]()
    for number, scores in reversed(list(enumerate(recent))):
        if found := lacking.intersection(map(id, rollouts_of(scores.groups))):
            lacking -= found
            calls.add(number)
    if ranks.sum(len(lacking)):
        return None
    return Scores.joined([recent[number] for number in sorted(calls.union(*ranks.gather(calls)))])


def _scores_of(groups: Sequence[Group], scores: Scores) -> Scores:
    """Picks out the scores of these groups, from which rollouts may have been dropped since they were scored."""
    scored, wanted = rollouts_of(scores.groups), rollouts_of(groups)
    for name, values in scores.by_reward.items():
        if len(values) != len(scored):
            raise GroupwiseError(f"scores has {len(values)} values of {name!r} for {len(scored)} rollouts.")
    places = {id(rollout): place for place, rollout in enumerate(scored)}
    if list(map(id, wanted)) != list(map(id, scored)) and all(id(rollout) in places for rollout in wanted):
        return scores.select([places[id(rollout)] for rollout in wanted], groups)
    if [each.token_ids for each in wanted] != [each.token_ids for each in scored]:
        raise GroupwiseError("These scores are of other rollouts. Score these groups, or give a list of numbers.")
    return replace(scores, groups=groups)


def _refuse_options_of_scores(run: Run, given: str, names: Sequence[str]) -> None:
    options = run.learner.objective.options | {"per_turn_advantages": run.config.per_turn_advantages}
    for name in filter(options.get, names):
        raise GroupwiseError(f"{name} has no effect on {given}. Give prepare what score returned, or remove {name}.")


def _numbers(given: Any, count: int) -> list[float | None]:
    values = _one_for_each("scores", given, count)
    for place, value in enumerate(values):
        if value is not None and not (isinstance(value, Real) and not math.isinf(value)):
            raise GroupwiseError(f"scores[{place}] must be a finite number, or None for no score, not {quoted(value)}.")
    return [None if value is None or math.isnan(value) else float(value) for value in values]


def _advantages(given: Any, rollouts: Sequence[Rollout], examples: Sequence[Example]) -> list[float | list[float]]:
    """Returns a number for each rollout, or one for each of its trained tokens. Those of the prompt get 0."""
    values = _one_for_each("advantages", given, len(rollouts))
    rows = [[_plain(each) for each in value] if isinstance(value, list | tuple) else [value] for value in values]
    for place, (value, row, rollout) in enumerate(zip(values, rows, rollouts, strict=True)):
        if isinstance(value, list | tuple) and len(row) != len(rollout.token_ids):
            raise GroupwiseError(
                f"advantages[{place}] has {len(row)} values, and that rollout has {len(rollout.token_ids)} token_ids. "
                "Give one for each token, the stop token included and without padding, or one number for the rollout."
            )
        if wrong := [each for each in row if not (isinstance(each, Real) and math.isfinite(each))]:
            raise GroupwiseError(f"advantages[{place}] must hold finite numbers, not {quoted(wrong[0])}.")
    advantages: list[float | list[float]] = []
    for value, row, example in zip(values, rows, examples, strict=True):
        numbers, start = list(map(float, row)), example.prompt_length
        if isinstance(value, list | tuple):
            advantages.append([numbers[place - start] if place >= start else 0.0 for place in example.trained])
        else:
            advantages.append(numbers[0])
    return advantages


def _one_for_each(name: str, given: Any, count: int) -> list[Any]:
    values = _plain(given)
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise GroupwiseError(f"{name} must be a list with an entry for each rollout, not {quoted(given)}.")
    if len(values := list(map(_plain, values))) != count:
        raise GroupwiseError(
            f"{name} has {len(values)} entries, and the groups have {count} rollouts. Give one flat list, with an "
            "entry for each rollout, group after group."
        )
    return values


def _plain(value: Any) -> Any:
    """Converts a tensor or an array to Python's numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _temperatures(rollouts: Sequence[Rollout], ranks: Ranks) -> list[float | None]:
    """Returns each temperature that any rank's rollouts were sampled at."""
    by_rank = ranks.gather(dict.fromkeys(rollout.temperature for rollout in rollouts))
    return list(dict.fromkeys(temperature for found in by_rank for temperature in found))


def _temperature(rollouts: Sequence[Rollout], ranks: Ranks) -> float | None:
    """Returns the one that they were sampled at, which the loss must use too. Greedy rollouts go with any."""
    temperatures = sorted(filter(None, _temperatures(rollouts, ranks)))
    if len(temperatures) > 1:
        raise GroupwiseError(
            f"These rollouts were sampled at temperatures {temperatures[0]:g} and {temperatures[1]:g}, and a batch "
            "has one. Prepare them apart, and call forward_backward on each batch."
        )
    return temperatures[0] if temperatures else None


def _without_greedy_logps(example: Example, rollout: Rollout) -> Example:
    """Drops the sampler's log-probs of a greedy rollout, which were not those of a draw."""
    return replace(example, logps=(math.nan,) * len(example.logps)) if rollout.temperature == 0 else example


def by_token(example: Example, values: Tensor) -> Tensor:
    """Spreads the values of an example's scored tokens over all after its prompt, with NaN where a branch begins."""
    spread = values.new_full((len(example.token_ids),), math.nan)
    spread[list(example.trained)] = values
    return spread[example.prompt_length :].clone()


def _whole_example(prompt: Prompt, rollout: Rollout) -> Example:
    offset, token_ids = len(prompt.token_ids), (*prompt.token_ids, *rollout.token_ids)
    starts = tuple(offset + branch.start for branch in rollout.branches[1:])
    places = tuple(sorted(set(range(offset, len(token_ids))) - {0, *starts}))
    by_place = {offset + place: each for place, each in rollout.support_by_place.items() if each != FORCED}
    supports = tuple(by_place.get(place, b"") for place in places) if by_place else ()
    logps, turn_ids = tuple(rollout.logps[place - offset] for place in places), (0,) * len(places)
    return Example(token_ids, offset, places, logps, turn_ids, images=prompt.images, supports=supports, starts=starts)


def _staleness(groups: Sequence[Group], run: Run) -> Metrics:
    """Measures, in steps, the age of rollouts that were sampled ahead or that a loop has kept."""
    versions = (version for each in rollouts_of(groups) for version in each.versions or [each.policy_version])
    ages = [run.state.step - version for version in versions]
    by_rank = run.ranks.gather(Counter(ages))
    counts = {age: sum(each[age] for each in by_rank) for age in set().union(*by_rank)}
    if not run.config.max_staleness and not any(counts):
        return {}
    mean = sum(age * count for age, count in counts.items()) / sum(counts.values())
    return {"sampling/staleness/mean": mean, "sampling/staleness/max": max(counts)}
