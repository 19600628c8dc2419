"""Checks on a run's arguments, each of which comes before the weights load."""

from collections.abc import Mapping
from inspect import iscoroutinefunction, signature
from typing import Any

from groupwise.config import OF_OUR_OWN_VLLM, TrainConfig
from groupwise.envs.agents.agent import Agent, FunctionAgent
from groupwise.envs.agents.command import CommandAgent
from groupwise.envs.agents.verifiers import Verifiers
from groupwise.errors import GroupwiseError, quoted, warn
from groupwise.learner.teacher import NOT_SAMPLED
from groupwise.objective.advantages import AdvantageRule
from groupwise.objective.objective import Objective
from groupwise.rewards.scoring import Scorer
from groupwise.runtime.distributed import Ranks


def check_sources(data: Any, conversations: Any, environment: Any, config: TrainConfig) -> None:
    if environment is not None and not callable(environment):
        raise GroupwiseError(
            "environment must make a new environment for each episode. Pass the class, or a function such as "
            f"lambda: MyEnvironment(...), not {environment!r:.60}."
        )
    if conversations is not None:
        if data is not None:
            raise GroupwiseError("data is prompts to sample from, and conversations need no sampling. Give only one.")
        for name in ("group_size", "resample_rounds", "max_staleness", "engine", "vllm_server_base_url"):
            if getattr(config, name) != getattr(TrainConfig, name):
                raise GroupwiseError(f"{name} has no effect on conversations, since nothing is sampled. Remove it.")
        return
    if environment is None:
        config.refuse_changed(["per_turn_advantages"], unless="an environment")


def checked_agent(agent: Any, has_other_turns: bool, config: TrainConfig) -> Agent | None:
    if agent is None:
        return None
    if has_other_turns:
        raise GroupwiseError("An agent runs its own tools and environment. Give the Trainer either those or the agent.")
    if config.system_prompt is not None:
        raise GroupwiseError("system_prompt has no effect on an agent, which writes its own messages. Put it there.")
    if config.masking_strategy is not None:
        raise GroupwiseError("An agent is trained on each sampled token once, and no other. Remove masking_strategy.")
    if isinstance(agent, Mapping) and [*agent] == ["command"]:
        return CommandAgent(agent["command"])
    if not (isinstance(agent, Agent) or callable(agent)):
        raise GroupwiseError(
            f"agent must be a function that plays one episode, {{'command': [...]}} or a gw.Verifiers, not "
            f"{quoted(agent)}."
        )
    return agent if isinstance(agent, Agent) else FunctionAgent(agent)


def data_or_tasks(data: Any, conversations: Any, agent: Agent | None) -> Any:
    """Returns the data, or by default a verifiers environment's tasks. It loads either way, so that a fault shows."""
    if not isinstance(agent, Verifiers):
        return data
    tasks = agent.data
    return tasks if data is None and conversations is None else data


def fitted_objective(
    objective: Objective | str, config: TrainConfig, scorer: Scorer | None, *, corrects: bool
) -> Objective:
    """Checks the objective against the run, and completes it from the config.

    `scorer` is None for conversations. `corrects` says that the sampler's probabilities can differ from the trainer's.
    """
    if isinstance(objective, str):
        objective = Objective.preset(objective)
    if not isinstance(objective, Objective):
        raise GroupwiseError(f"objective must be a preset's name or an Objective, not {type(objective).__name__}.")
    if scorer is not None and scorer.has_an_agent and len(objective.reward_weights or ()) == len(scorer.rewards) > 0:
        objective = Objective(**objective.options | {"reward_weights": (*objective.reward_weights, 1.0)})
    rule = AdvantageRule(objective.options)
    if scorer is not None and scorer.names:
        rule.weights(len(scorer.names))
    if (
        config.group_size == 1
        and (scorer is None or scorer.names)
        and objective.advantage_estimator == "group_relative"
    ):
        raise GroupwiseError(
            "With group_size=1 every advantage is 0, since a group is its own baseline. Use 2 or more."
            + " To learn from the teacher alone, use the preset distill." * bool(objective.teacher_coef)
        )
    if scorer is None and objective._loss.teacher_in_advantage:
        raise GroupwiseError(NOT_SAMPLED)
    if objective._loss.teacher_in_advantage and config.top_k == 1 and config.filter_correction:
        raise GroupwiseError(
            "With top_k=1 every token is certain, so teacher_loss='sampled' has no gradient. Remove top_k, or set "
            "teacher_loss to forward_kl, reverse_kl or jsd."
        )
    if config.resample_rounds and objective.teacher_coef:
        raise GroupwiseError("A group with tied rewards still learns from the teacher. Remove resample_rounds.")
    filled: dict[str, Any] = {}
    if objective.aggregation == "constant" and objective.max_completion_length is None:
        filled["max_completion_length"] = config.max_new_tokens
    if objective.sampler_correction_mode is not None and not config.sampler_correction:
        raise GroupwiseError("sampler_correction=False contradicts the objective's sampler_correction_mode. Keep one.")
    if corrects and config.sampler_correction and objective.sampler_correction_mode is None:
        filled["sampler_correction_mode"] = "token_truncate"  # a sequence's weight strays further the longer it is
    return Objective(**objective.options | filled) if filled else objective


def check_precision(config: TrainConfig, *, has_adapter: bool, is_quantised: bool) -> None:
    if config.load_in_4bit and not has_adapter:
        raise GroupwiseError("With load_in_4bit only an adapter can be trained. Give peft_config too.")
    if config.fsdp and is_quantised:
        raise GroupwiseError("fsdp cannot shard a quantised model. Remove it, to give each rank the whole model.")


def check_ranks(ranks: Ranks, config: TrainConfig) -> None:
    if config.fsdp and ranks.group is None:
        raise GroupwiseError("fsdp needs ranks. Start with torchrun, or with groupwise train --processes N.")
    if config.prompts_per_batch < ranks.size:
        warn(f"Ranks take whole groups, so some of the {ranks.size} will be idle. Raise prompts_per_batch.")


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


def warn_of_a_length_bias(objective: Objective, fix: str = "aggregation='sequence_mean'") -> None:
    if objective.importance_sampling_level == "sequence" and objective.aggregation in ("token_mean", "constant"):
        warn(
            "importance_sampling_level='sequence' gives a completion one ratio, and a mean over tokens then weighs it "
            f"by its length. For GSPO as it was published, set {fix}."
        )


def warn_of_a_long_warmup(config: TrainConfig) -> None:
    if config.warmup_steps >= config.steps:
        warn(f"The run ends before its warm-up does, so it never reaches learning_rate={config.learning_rate:g}.")


def warn_of_doubtful_settings(config: TrainConfig) -> None:
    unused = [name for name in (*OF_OUR_OWN_VLLM, "vllm_server_base_url") if getattr(config, name)]
    if unused and not config.uses_vllm:
        warn(f"engine is builtin, so this run does not use {' or '.join(unused)}.")
    if config.biasing:
        warn(
            f"Sampling with {', '.join(config.biasing)} biases the gradient: tokens are drawn from another "
            "distribution than the loss uses. Remove that for an unbiased update."
        )


def warn_of_options_that_need_steps(config: TrainConfig) -> None:
    """Warns a loop that does not use `steps()` of the settings that then have no effect."""
    idle = {
        "no checkpoint is written": config.output_dir and config.save_total_limit,
        "report_to has no effect": config.report_to,
        "nothing is sampled ahead": config.max_staleness,
        "nothing stops early": config.early_stopping_patience,
    }
    if named := [what for what, is_set in idle.items() if is_set]:
        warn(f"Outside `for step in trainer.steps()`, {' and '.join(named)}. Loop over that instead.")


def refuse_dynamic_sampling(config: TrainConfig) -> None:
    if config.resample_rounds:
        raise GroupwiseError(
            "resample_rounds is a part of train(), and has no effect on a loop of your own. Remove it, and call "
            "sample() again in place of the groups that you drop."
        )
