"""The policy and the sampler of a run, fitted to its model and device."""

from dataclasses import replace
from functools import partial

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from groupwise.errors import GroupwiseError
from groupwise.policy.backbone import Speedup
from groupwise.policy.budget import TokenBudget
from groupwise.policy.policies import PlainPolicy, Policy, TreePolicy
from groupwise.policy.probe import choose_policy
from groupwise.policy.speedups import offered, sped_up
from groupwise.sampling.draft import declared_stop_ids
from groupwise.sampling.generate_engine import GenerateEngine
from groupwise.sampling.sampler import Engine, Sampler
from groupwise.sampling.tree_engine import TreeEngine
from groupwise.training.config import TrainConfig

_LAYER_STEPS_WORTH_COMPILING = 60_000


def make_policy(
    model: PreTrainedModel, config: TrainConfig, bf16: bool, context_length: int | None
) -> tuple[Policy, list[str]]:
    """The policy, and a note on each speed-up that it has to do without."""
    policy = replace(choose_policy(model), bf16=bf16)
    if not isinstance(policy, TreePolicy):
        assert isinstance(policy, PlainPolicy)
        if config.torch_compile:
            raise _cannot_compile(f"this model is off the tree path, because {policy.reason}")
        return policy, []
    wanted = offered(policy) + [Speedup.COMPILE] * _compiles(policy, config)
    policy, failures = sped_up(policy, wanted, context_length)
    if config.torch_compile and Speedup.COMPILE in failures:
        raise _cannot_compile(failures[Speedup.COMPILE])
    return policy, [f"Note: running without {speedup}, because {reason}" for speedup, reason in failures.items()]


def make_sampler(policy: Policy, tokenizer: PreTrainedTokenizerBase, budget: TokenBudget) -> Sampler:
    """For the budget as it is now. The cache takes the memory that activations take in the update."""
    engine: Engine = GenerateEngine(policy.model, policy.bf16)
    if isinstance(policy, TreePolicy):
        engine = TreeEngine(
            partial(policy.decoder, budget.passing_tokens), budget.bytes // policy.cache_bytes_per_token
        )
    return Sampler(engine, tokenizer, declared_stop_ids(policy.model, tokenizer))


def _compiles(policy: Policy, config: TrainConfig) -> bool:
    """By a count and not by timing, so that a run repeats."""
    if config.torch_compile is not None:
        return config.torch_compile
    batches = config.steps / (config.steps_per_generation * config.num_iterations)
    layer_steps = batches * config.max_new_tokens * len(policy.layers)
    return policy.model.device.type != "mps" and layer_steps >= _LAYER_STEPS_WORTH_COMPILING


def _cannot_compile(reason: str) -> GroupwiseError:
    return GroupwiseError(f"torch_compile=True cannot take effect: {reason}. Leave it unset, or set it to False.")
