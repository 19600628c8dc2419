"""The policy and the sampler of a run, fitted to its model and device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from groupwise.data.chat import Chat
from groupwise.data.turns import end_of_turn_ids
from groupwise.errors import GroupwiseError
from groupwise.policy.backbone import Speedup
from groupwise.policy.budget import TokenBudget
from groupwise.policy.device import pick_bf16
from groupwise.policy.generating import generate
from groupwise.policy.policies import PlainPolicy, Policy, TreePolicy
from groupwise.policy.probe import choose_policy, why_blind
from groupwise.policy.routing import Routers
from groupwise.policy.speedups import BF16, offered, sped_up
from groupwise.policy.vision import placeholder_ids
from groupwise.sampling.draft import TokenRules, declared_stop_ids, ids_without_text
from groupwise.sampling.episode import Agent
from groupwise.sampling.generate_engine import GenerateEngine
from groupwise.sampling.sampler import Engine, Sampler
from groupwise.sampling.tree_engine import TreeEngine
from groupwise.training.config import TrainConfig
from groupwise.training.task import Task

_LAYER_STEPS_WORTH_COMPILING = 60_000
_ROWS_THAT_FILL_A_CPU = 128


def checked_policy(model: PreTrainedModel, task: Task, shows_pictures: bool) -> Policy:
    """On the tree if it is right there: with pictures too, if the run has any."""
    policy, sight = choose_policy(model), task.encode.sight
    if sight is None:
        return policy
    try:
        blind_because = why_blind(policy, sight.trial(task.encode.chat))
    except GroupwiseError:
        if shows_pictures:
            raise
        blind_because = "a trial picture failed"
    if not isinstance(policy, TreePolicy) or blind_because is None:
        return policy
    return PlainPolicy(model, blind_because) if shows_pictures else replace(policy, blind_because=blind_because)


def sped_up_policy(
    policy: Policy, config: TrainConfig, context_length: int | None, say: Callable[[list[str]], None]
) -> Policy:
    """Says which speed-ups it has to do without. One that the config asks for is an error instead."""
    model, checkpoints_pictures = policy.model, config.gradient_checkpointing is not False
    policy = replace(policy, bf16=pick_bf16(model.device, config.bf16), checkpoints_pictures=checkpoints_pictures)
    if model.dtype == torch.float64:
        policy.bf16 = False
        if config.bf16:
            raise _cannot("bf16", "the model is in float64")
    if isinstance(policy, PlainPolicy) and config.torch_compile:
        raise _cannot("torch_compile", f"this model is off the tree path, because {policy.reason}")
    if not isinstance(policy, TreePolicy):
        return policy

    wanted = offered(policy)
    if _compiles(policy, config):
        say(["Compiling the model's layers, which can take a minute. torch_compile=False skips this."])
        wanted.append(Speedup.COMPILE)
    policy, failures = sped_up(policy, wanted, context_length)
    for option, name in (("bf16", BF16), ("torch_compile", Speedup.COMPILE)):
        if getattr(config, option) and name in failures:
            raise _cannot(option, failures[name])
    say([f"Note: running without {name}, because {reason}" for name, reason in failures.items()])
    return policy


def make_sampler(
    policy: Policy,
    tokenizer: PreTrainedTokenizerBase,
    tokens: TokenRules,
    budget: TokenBudget,
    agent: Agent | None = None,
) -> Sampler:
    """For the budget as it is now. The cache takes the memory that activations take in the update."""
    engine: Engine = GenerateEngine(partial(generate, policy))
    if isinstance(policy, TreePolicy):
        engine = TreeEngine(
            partial(policy.decoder, budget.passing_tokens), budget.bytes // policy.cache_bytes_per_token
        )
        if policy.model.device.type == "cpu":
            engine = replace(engine, max_rows=_ROWS_THAT_FILL_A_CPU)
    return Sampler(engine, tokenizer, tokens, agent)


def token_rules(model: PreTrainedModel, chat: Chat) -> TokenRules:
    stop, head = frozenset(declared_stop_ids(model, chat.tokenizer)), model.get_output_embeddings()
    head_size = getattr(head, "out_features", None) or model.config.get_text_config().vocab_size
    banned = {*placeholder_ids(model.config), *ids_without_text(chat.tokenizer, head_size) - stop}
    return TokenRules(stop, stop | end_of_turn_ids(chat, stop), tuple(sorted(banned)))


def _compiles(policy: Policy, config: TrainConfig) -> bool:
    """By a count and not by timing, so that a run repeats."""
    if Routers.of(policy.model) is not None:
        if config.torch_compile:
            raise _cannot("torch_compile", "compiled layers would hide what a mixture of experts' routers choose")
        return False
    if config.torch_compile is not None:
        return config.torch_compile
    batches = config.steps / (config.steps_per_generation * config.num_iterations)
    layer_steps = batches * config.max_new_tokens * len(policy.layers)
    return policy.model.device.type != "mps" and layer_steps >= _LAYER_STEPS_WORTH_COMPILING


def _cannot(option: str, reason: str) -> GroupwiseError:
    return GroupwiseError(f"{option}=True cannot take effect: {reason}. Leave it unset, or set it to False.")
