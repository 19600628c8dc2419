"""What happens before the first step: arguments are checked, cheapest first, and the run is described."""

from dataclasses import asdict
from inspect import iscoroutinefunction, signature
from typing import Any

from groupwise.data.feed import Feed
from groupwise.data.prompts import PromptEncoder
from groupwise.errors import GroupwiseError, warn
from groupwise.objective.advantages import AdvantageRule
from groupwise.objective.objective import Objective
from groupwise.policy.loading import ModelSource
from groupwise.policy.policies import PlainPolicy, Policy, TreePolicy
from groupwise.rewards.scoring import Scorer, TrainerState
from groupwise.sampling.settings import SamplingSettings
from groupwise.training.config import TrainConfig
from groupwise.types import Group, Prompt, Rollout

_TRIAL_TEXT = "The answer is 1."


def fitted_objective(objective: Objective | str, config: TrainConfig, scorer: Scorer) -> Objective:
    """The objective, checked against the run and completed from it."""
    if isinstance(objective, str):
        objective = Objective.preset(objective)
    if not isinstance(objective, Objective):
        raise GroupwiseError(f"objective must be a preset's name or an Objective, not {type(objective).__name__}.")
    rule = AdvantageRule(objective.options)
    rule.weights(len(scorer.names))
    if config.group_size == 1 and rule.estimator.built_in:
        raise GroupwiseError(
            "With group_size=1 every advantage is 0, since a group is its own baseline. Use 2 or more."
        )
    if objective.aggregation == "constant" and objective.max_completion_length is None:
        return Objective(**objective.options | {"max_completion_length": config.max_new_tokens})
    return objective


def make_feed(
    data: Any,
    source: ModelSource,
    scorer: Scorer,
    config: TrainConfig,
    settings: SamplingSettings,
    shuffle: bool | None,
) -> Feed:
    vocabulary = getattr(source.config.get_text_config(), "vocab_size", None) or len(source.tokenizer)
    if unknown := [token for token in settings.stop_token_ids if token >= vocabulary]:
        raise GroupwiseError(f"stop_token_ids has {unknown[0]}, but the model's ids end at {vocabulary - 1}.")
    limit = config.max_prompt_length
    if (context := source.context_length) is not None:
        if settings.max_new_tokens >= context:
            raise GroupwiseError(
                f"max_new_tokens={settings.max_new_tokens} leaves no room for a prompt in the model's context of "
                f"{context} tokens. Lower it."
            )
        limit = min(limit or context, context - settings.max_new_tokens)

    def check(prompt: Prompt) -> None:
        scorer.check_columns(prompt)
        if max(prompt.token_ids) >= vocabulary:
            raise GroupwiseError(
                f"{prompt.source} has token id {max(prompt.token_ids)}, but the model's ids end at {vocabulary - 1}. "
                "Use the model's own tokenizer, or resize its embeddings."
            )

    encode = PromptEncoder(
        source.tokenizer,
        config.prompt_column,
        config.system_prompt,
        config.use_chat_template,
        config.chat_template_kwargs,
        config.prompt_template,
    )
    return Feed(data, encode, check, max_prompt_length=limit, shuffle=shuffle, seed=config.seed)


def try_rewards(scorer: Scorer, prompt: Prompt, source: ModelSource, config: TrainConfig) -> None:
    """Score one made-up group, so that a faulty reward shows before the weights load."""
    token_ids = tuple(source.tokenizer.encode(_TRIAL_TEXT, add_special_tokens=False))
    rollout = Rollout(token_ids, (0.0,) * len(token_ids), _TRIAL_TEXT, "stop", policy_version=0)
    try:
        scorer([Group(prompt, (rollout,) * config.group_size)], TrainerState(0, config.steps))
    except GroupwiseError as error:
        error.args = (f"{error} This was a trial on {_TRIAL_TEXT!r}, which check_rewards=False turns off.",)
        raise


def check_callbacks(callbacks: Any) -> None:
    def takes_metrics(callback: Any) -> bool:
        try:
            signature(callback).bind({})
        except TypeError:
            return False
        except ValueError:  # some built-in functions have no signature
            return True
        return not iscoroutinefunction(callback)

    if not isinstance(callbacks, list | tuple) or not all(map(takes_metrics, callbacks)):
        raise GroupwiseError("callbacks must be a list of functions, not async, that each take a step's metrics.")


def warn_of_doubtful_settings(config: TrainConfig) -> None:
    if config.warmup_steps >= config.steps:
        warn(f"The run ends before its warm-up does, so it never reaches learning_rate={config.learning_rate:g}.")
    if config.active_filters:
        warn(
            f"Sampling with {', '.join(config.active_filters)} biases the gradient: tokens are drawn from a filtered "
            "distribution, while the loss uses the unfiltered one. Leave the filters off for an unbiased update."
        )


def describe(source: ModelSource, policy: Policy, feed: Feed, config: TrainConfig, token_budget: int) -> list[str]:
    """What was picked for the user, and the counts that follow from the config."""
    model, rows = policy.model, config.prompts_per_batch * config.group_size
    precision = str(model.dtype).removeprefix("torch.")
    if policy.bf16:
        precision = f"bfloat16 over {precision} weights"
    path = "prefix tree"
    if isinstance(policy, TreePolicy) and policy.speedups:
        path += f", with {', '.join(policy.speedups)}"
    if isinstance(policy, PlainPolicy):
        path = f"plain padded rows and generate, which is slower, because {policy.reason}"
    steps_a_batch = config.steps_per_generation * config.num_iterations
    lines = [
        f"Model: {source.name}, {model.num_parameters() / 1e6:,.1f}M parameters, {precision} on {model.device}",
        f"Path: {path}",
        f"Data: {'a stream of' if feed.prompts is None else format(len(feed.prompts), ',')} prompts",
        f"Batch: {config.prompts_per_batch} prompts x {config.group_size} = {rows} completions of up to "
        f"{config.max_new_tokens} tokens, for {steps_a_batch} of the {config.steps} steps",
        f"Step: {rows / config.steps_per_generation:g} completions, in micro-batches of up to {token_budget:,} tokens"
        + {True: ", checkpointed", False: ", never checkpointed", None: ""}[config.gradient_checkpointing],
    ]
    if feed.encode.is_plain(feed.first.content) and source.tokenizer.chat_template:
        lines.append(
            "Note: text prompts go to this chat model as they are. use_chat_template makes them user messages."
        )
    return lines


def resolved_recipe(
    source: ModelSource, data: Any, scorer: Scorer, objective: Objective, config: TrainConfig
) -> dict[str, Any]:
    return {
        "model": source.name,
        "data": str(data) if isinstance(data, str) or hasattr(data, "__fspath__") else f"<{type(data).__name__}>",
        "rewards": scorer.names,
        "objective": objective.options,
        "config": asdict(config),
    }
