"""A recipe as `groupwise eval` reads it: what only training needs is left out, and flags set the evaluation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from groupwise.cli.recipe import READERS, evaluation_keys, flag_values, recipe_sections
from groupwise.config import TrainConfig
from groupwise.engine.sampling_params import SamplingParams
from groupwise.envs.agents.verifiers import Verifiers
from groupwise.errors import GroupwiseError, unknown_name, warn
from groupwise.evaluation.evaluation import KEYS
from groupwise.evaluation.sets import has_names
from groupwise.objective.objective import Objective

_NAMED = ("model", "tokenizer", "rewards", "tools", "environment", "agent")
_OF_THE_CONFIG = (
    *("prompt_column", "prompt_template", "system_prompt", "use_chat_template", "chat_template_kwargs"),
    *("processor_kwargs", "max_prompt_length", "check_rewards", "on_reward_error", "reward_timeout", "seed"),
    *("reward_workers", "reward_concurrency", "prompts_per_batch", "token_budget", "bf16", "torch_compile", "device"),
    *("vllm_server_base_url", "vllm_server_timeout", "vllm_api_key_env", "split_special_tokens"),
    *("engine", "vllm_path", "vllm_gpus", "vllm_args", "dtype", "load_in_4bit", "trust_remote_code", "kv_cache_tokens"),
    *("revision", "tokenizer_revision"),
)
_FLAGS = (*_NAMED, *KEYS, *_OF_THE_CONFIG, "reward_weights", "against", "json")


def read_evaluation(path: Path, flags: Sequence[str]) -> dict[str, Any]:
    """Returns the arguments of a `Trainer` that only evaluates."""
    recipe, objective, config = recipe_sections(path)
    given = dict(flag_values(flags))
    if unknown := [key for key in given if key not in _FLAGS]:
        raise unknown_name("flag of eval", unknown[0], _FLAGS)
    named = {key: (given[key], Path()) if key in given else (recipe.get(key), path.parent) for key in _NAMED}
    arguments = {key: READERS[key](key, *each) for key, each in named.items() if each[0] not in (None, [], "")}
    if "model" not in arguments:
        raise GroupwiseError(f"{path} needs 'model', or give --model.")

    sampling = {name: value for name, value in config.items() if name in SamplingParams.names()}
    flagged, written = (
        evaluation_keys({key: given[key] for key in KEYS if key in given}, Path()),
        recipe.get("evaluate") or {},
    )
    by_name = {"": written} if not has_names(written) else {"": {}} if "data" in given else written
    sets = {
        str(name): sampling | evaluation_keys(each, path.parent, but=given) | flagged for name, each in by_name.items()
    }
    if isinstance(agent := arguments.get("agent"), Verifiers) and "data" not in sets.get("", ["data"]):
        sets[""]["data"] = agent.data
        if "agent" not in given:
            warn(f"There is no held-out data, so this evaluates on the tasks that {agent.id} trains on.")
    if any("data" not in keys for keys in sets.values()):
        raise GroupwiseError(f"There is no held-out data. Give --data FILE, or add 'evaluate: FILE' to {path}.")
    keys = next(iter(sets.values()))
    settings = {key: value for key, value in (config | given).items() if key in _OF_THE_CONFIG}
    for revision, of in (("revision", "model"), ("tokenizer_revision", "tokenizer")):
        if of in given and revision not in given:  # the recipe's is that of another
            settings.pop(revision, None)
    settings["max_new_tokens"] = keys.get("max_new_tokens", TrainConfig.max_new_tokens)
    return arguments | {
        "data": keys["data"],
        "evaluate": sets.get("", sets),
        "objective": Objective(reward_weights=(objective | given).get("reward_weights")),
        "config": TrainConfig(steps=1, progress=False, **settings),
    }
