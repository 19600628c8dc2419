"""Turns a YAML recipe and its command-line flags into the arguments of `Trainer`."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from groupwise.checks import number, text
from groupwise.cli import references
from groupwise.cli.references import located, section
from groupwise.cli.runs import run_folder
from groupwise.config import TrainConfig
from groupwise.errors import GroupwiseError, quoted, unknown_name
from groupwise.evaluation.evaluation import KEYS as _EVALUATE_KEYS
from groupwise.evaluation.sets import has_names
from groupwise.foreign_names import refuse_foreign_name
from groupwise.learner.teacher import is_an_address
from groupwise.objective.objective import Objective, option_names
from groupwise.objective.presets import PRESETS
from groupwise.provenance.recipe import MISSING
from groupwise.yaml_text import Keys, key_name, parse_yaml, read_yaml

_TEXT_FLAGS = (
    *("model", "ref_model", "teacher", "tokenizer", "data", "conversations"),
    *("output_dir", "prompt_column", "prompt_template", "system_prompt", "vllm_server_base_url"),
    *("vllm_path", "vllm_args", "project", "run_name", "vote", "success_reward"),
    *("resume_from", "revision", "tokenizer_revision", "ref_model_revision", "teacher_revision"),
)
_SOURCES = ("data", "conversations", "evaluate", "evaluate.data")
_UNSET_BY_DEFAULT = [each.name for each in fields(TrainConfig) if each.default is None]
_KNOWN = Keys(
    text={
        *("agent.command", "agent.verifiers", "agent.verifiers.id", "agent.verifiers.python"),
        *(*_TEXT_FLAGS, "rewards.regex", "rewards.regex.pattern", "evaluate.stop_strings", "evaluate.success_reward"),
        *(f"config.{name}" for name in (*_TEXT_FLAGS, "stop_strings", "metric_for_best_model")),
        *(f"{owner}.constraint.{kind}" for owner in ("config", "evaluate") for kind in ("regex", "choice")),
        *(source + key for source in _SOURCES for key in ("", ".data", ".split", ".name", ".revision", ".encoding")),
    },
    optional={
        *(*_SOURCES, "ref_model", "teacher", "tokenizer", "peft_config", "tools", "environment", "optimizer"),
        "agent",
        *(f"config.{name}" for name in (*_UNSET_BY_DEFAULT, "max_grad_norm", "reward_timeout")),
    },
    choices=("objective.scale_rewards", "peft_config.bias"),
)


def _model(key: str, value: Any, folder: Path) -> str:
    return located(text(key, value), folder)


def evaluation_keys(value: Any, folder: Path, but: Container[str] = ()) -> dict[str, Any]:
    keys = section("evaluate", value) if isinstance(value, Mapping) else {"data": value}
    if unknown := [name for name in keys if name not in _EVALUATE_KEYS]:
        refuse_foreign_name(unknown[0])
        raise unknown_name("key of evaluate", unknown[0], _EVALUATE_KEYS)
    keys = {name: each for name, each in keys.items() if name not in but}
    if "data" in keys:
        data = references.data("evaluate's data", keys["data"], folder)
        keys["data"] = (
            references.as_named(list(data), data) if isinstance(data, Iterator) else data
        )  # it is read more than once
    if keys.get("vote") is not None:
        keys["vote"] = references.function("vote", keys["vote"], folder)
    return keys


def _evaluation(key: str, value: Any, folder: Path) -> dict[str, Any]:
    if has_names(value) and key == "evaluate":
        return {str(name): _evaluation(name, each, folder) for name, each in value.items()}
    return evaluation_keys({"data": None} | section("evaluate", value) if isinstance(value, Mapping) else value, folder)


READERS = {
    "model": _model,
    "ref_model": _model,
    "teacher": lambda key, value, folder: value if is_an_address(value) else _model(key, value, folder),
    "tokenizer": _model,
    "peft_config": lambda key, value, _folder: section(key, value),
    "data": references.data,
    "conversations": references.data,
    "rewards": references.functions,
    "tools": references.functions,
    "environment": references.function,
    "agent": references.agent,
    "optimizer": references.function,
    "evaluate": _evaluation,
}
_KEYS = (*READERS, "objective", "config")


def recipe_sections(path: Path) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Reads a recipe, and returns the whole of it, its `objective` section and its `config` section, as written."""
    if not path.is_file():
        raise GroupwiseError(
            f"There is no recipe {str(path)!r}. The YAML file comes first, then flags: RECIPE.yaml --model DIR"
        )
    recipe = section(str(path), read_yaml(path, _KNOWN))
    for key in recipe:
        if key not in _KEYS:
            _refuse_misplaced(key)
            raise unknown_name("recipe key", key, _KEYS)
    objective = recipe.get("objective", {})
    if objective is None:
        raise GroupwiseError(f"'objective' is empty in {path}. Name a preset, or remove the key to get dapo.")
    objective = {"preset": objective} if isinstance(objective, str) else section("objective", objective)
    config = section("config", recipe.get("config"))
    _refuse_misplaced_in(objective, config)
    return recipe, objective, config


def read_recipe(path: Path, flags: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the arguments of `Trainer` for a recipe, with `flags` as overrides.

    Files that the recipe names are looked for beside it, then in the working directory.
    """
    recipe, objective, config = recipe_sections(path)
    given = dict(flag_values(flags))
    named = {key: (given.pop(key), Path()) if key in given else (recipe.get(key), path.parent) for key in READERS}
    named = {key: each for key, each in named.items() if each[0] not in (None, [], "")}
    for key in given:
        refuse_foreign_name(key)
    is_whole = named.keys() & {"environment", "conversations"} or references.is_verifiers(named.get("agent", [None])[0])
    for key in ("model", *(() if is_whole else ("data", "rewards"))):
        if key not in named and not (key == "rewards" and named.keys() & {"teacher", "agent"}):
            raise GroupwiseError(
                f"{path} needs {key!r}. A recipe has a model, and data and rewards, an environment or conversations. "
                "A teacher or an agent can take the place of rewards."
            )
    _refuse_blanks(
        path, {key: value for key, (value, _) in named.items()} | {k: v for k, v in config.items() if k not in given}
    )
    # Before the objective, since a user's file may register a surrogate.
    arguments = {key: READERS[key](key, value, folder) for key, (value, folder) in named.items()}

    _add_flags(given, objective, config)
    config["output_dir"] = run_folder(config.get("output_dir"), path.stem)
    preset = objective.pop("preset", "dapo")
    return arguments | {"objective": Objective.preset(preset, **objective), "config": TrainConfig(**config)}


def _refuse_blanks(path: Path, values: Mapping[str, Any]) -> None:
    """Refuses a run folder's recipe while it lacks what could not be written down."""

    def blanks(value: Any) -> Iterator[str]:
        if isinstance(value, Mapping | list):
            for each in value.values() if isinstance(value, Mapping) else value:
                yield from blanks(each)
        elif isinstance(value, str) and value.startswith(MISSING):
            yield value.removeprefix(MISSING)

    if lacking := {key: what for key, value in values.items() for what in blanks(value)}:
        raise GroupwiseError(
            f"{path} lacks {'; and '.join(lacking.values())}. Replace each '{MISSING.strip()}' in it, or give "
            f"{' and '.join(f'--{key}' for key in lacking)}."
        )


def read_settings(path: Path, flags: Sequence[str]) -> tuple[dict[str, Any], bool, bool]:
    """Returns the arguments of `Trainer` that decide its memory. It runs no code.

    With them come whether the objective has a KL penalty, and whether it has a teacher's term.
    """
    recipe, objective, config = recipe_sections(path)
    given = dict(flag_values(flags))
    named = {key: (given.pop(key), Path()) if key in given else (recipe.get(key), path.parent) for key in READERS}
    wanted = [key for key in ("model", "ref_model", "teacher", "peft_config") if named[key][0] not in (None, [], "")]
    if "model" not in wanted:
        raise GroupwiseError(f"{path} needs 'model', or give --model.")
    _add_flags(given, objective, config)
    arguments = {key: READERS[key](key, *named[key]) for key in wanted}
    has_kl = number(at_least=0)("beta", objective.get("beta", 0)) > 0
    of_the_preset = PRESETS.get(str(objective.get("preset")).lower(), {}).get("teacher_coef", 0)
    distils = number(at_least=0)("teacher_coef", objective.get("teacher_coef", of_the_preset)) > 0
    config["output_dir"] = path.stem  # as the command would give it one
    return arguments | {"config": TrainConfig(**config)}, has_kl, distils


def _add_flags(given: Mapping[str, Any], objective: dict[str, Any], config: dict[str, Any]) -> None:
    for length in ("steps", "epochs") if given.get("steps") or given.get("epochs") else ():
        config.pop(length, None)  # a flag for either replaces the recipe's length
    for key, value in given.items():
        if key == "objective":
            objective |= {"preset": value} if isinstance(value, str) else section("--objective", value)
        elif (home := _section_of(key)) is not None:
            (config if home == "config" else objective)[key] = value
        else:
            refuse_foreign_name(key)
            raise unknown_name(
                "flag", key, [*_KEYS[:-1], "processes", "check", *TrainConfig.names(), "preset", *option_names()]
            )
    _refuse_misplaced_in(objective, config)


def chosen_folder(path: Path, flags: Sequence[str]) -> Any:
    """Returns the `output_dir` that a flag or the recipe gives, or None."""
    return (recipe_sections(path)[2] | dict(flag_values(flags))).get("output_dir")


def _section_of(key: str) -> str | None:
    return "config" if key in TrainConfig.names() else "objective" if key in ("preset", *option_names()) else None


def _refuse_misplaced_in(objective: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    for home, keys in (("config", config), ("objective", objective)):
        for key in keys:
            _refuse_misplaced(key, found_in=home)


def _refuse_misplaced(key: str, found_in: str | None = None) -> None:
    refuse_foreign_name(key)
    if (home := _section_of(key)) not in (None, found_in):
        raise GroupwiseError(f"{key!r} belongs under '{home}:' in the recipe. Move it there.")


def flag_values(flags: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Parses `--key value`, `--key=value`, or a lone `--key` for true. Values are YAML, except those of text flags."""
    words = list(flags)
    while words:
        flag, joined, value = words.pop(0).partition("=")
        if not flag.startswith("--"):
            raise GroupwiseError(f"Unexpected {quoted(flag)}. Flags are written --key value, and lists --key '[a, b]'.")
        key = key_name(flag[2:])
        if not joined and (not words or words[0].startswith("--")):
            if key in _TEXT_FLAGS:
                raise GroupwiseError(f"{flag} needs a value. Join one that starts with dashes to it, as in {flag}=--x.")
            yield key, True
            continue
        value = value if joined else words.pop(0)
        path = f"{home}.{key}" if (home := _section_of(key)) else key
        is_unset = path in _KNOWN.optional and value.lower() in ("none", "null")
        yield key, value if _is_verbatim(key, value) and not is_unset else parse_yaml(value, flag, _KNOWN, path)


def _is_verbatim(key: str, value: str) -> bool:
    if key in ("data", "conversations", "stop_strings", "vllm_args"):
        return not value.startswith(("[", "{") if key in _SOURCES else "[")
    return key in _TEXT_FLAGS
