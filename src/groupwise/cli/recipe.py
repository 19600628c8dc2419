"""A recipe and its flags, as the arguments of `Trainer`."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from groupwise import rewards as built_in
from groupwise.checks import each, mapping, text
from groupwise.cli.runs import run_folder
from groupwise.cli.yaml_text import key_name, parse_yaml
from groupwise.errors import GroupwiseError, unknown_name
from groupwise.objective.objective import Objective, option_names
from groupwise.training.config import TrainConfig

_KEYS = ("model", "tokenizer", "data", "rewards", "objective", "config")
_TEXT_FLAGS = ("model", "tokenizer", "data", "output_dir", "prompt_column", "prompt_template", "system_prompt")


def read_recipe(path: Path, flags: Sequence[str] = ()) -> dict[str, Any]:
    """Files that the recipe names are looked for beside it, then in the working directory."""
    if not path.is_file():
        raise GroupwiseError(
            f"There is no recipe {str(path)!r}. The command is: groupwise train RECIPE.yaml --key value"
        )
    recipe = _section(str(path), parse_yaml(path.read_bytes(), str(path)))
    for key in recipe:
        if key not in _KEYS:
            _refuse_misplaced(key)
            raise unknown_name("recipe key", key, _KEYS)
    for key in ("model", "tokenizer", "data"):
        if recipe.get(key) is not None:
            recipe[key] = _located(text(key, recipe[key]), path.parent)
    objective = recipe.get("objective", {})
    if objective is None:
        raise GroupwiseError(f"'objective' is empty in {path}. Name a preset, or remove the key to get dapo.")
    objective = {"preset": objective} if isinstance(objective, str) else _section("objective", objective)
    config = _section("config", recipe.get("config"))

    folder, given = path.parent, dict(_flag_values(flags))
    if "rewards" in given:
        recipe["rewards"], folder = given.pop("rewards"), Path()
    for key in ("model", "data", "rewards"):
        if not given.get(key, recipe.get(key)):
            raise GroupwiseError(f"{path} needs {key!r}. A recipe has model, data and rewards at least.")
    # Before the objective, since a reward's file may register a surrogate.
    recipe["rewards"] = [_reward(name, folder) for name in each(text)("rewards", recipe["rewards"])]

    for key, value in given.items():
        if key == "objective":
            objective |= {"preset": value} if isinstance(value, str) else _section("--objective", value)
        elif (section := _section_of(key)) is not None:
            (config if section == "config" else objective)[key] = value
        elif key in _KEYS[:3]:
            recipe[key] = value
        else:
            raise unknown_name("flag", key, [*_KEYS[:-1], *TrainConfig.names(), "preset", *option_names()])
    for section, keys in (("config", config), ("objective", objective)):
        for key in keys:
            _refuse_misplaced(key, found_in=section)

    config["output_dir"] = run_folder(config.get("output_dir"), path.stem)
    preset = objective.pop("preset", "dapo")
    return recipe | {"objective": Objective.preset(preset, **objective), "config": TrainConfig(**config)}


def _section(name: str, value: Any) -> dict[str, Any]:
    return {key_name(key): item for key, item in mapping(name, {} if value is None else value).items()}


def _section_of(key: str) -> str | None:
    return "config" if key in TrainConfig.names() else "objective" if key in ("preset", *option_names()) else None


def _refuse_misplaced(key: str, found_in: str | None = None) -> None:
    if (section := _section_of(key)) not in (None, found_in):
        raise GroupwiseError(f"{key!r} belongs under '{section}:' in the recipe. Move it there.")


def _flag_values(flags: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """`--key value`, `--key=value`, or a lone `--key` for true. Values are read as YAML."""
    words = list(flags)
    while words:
        flag, joined, value = words.pop(0).partition("=")
        if not flag.startswith("--"):
            raise GroupwiseError(f"Unexpected {flag!r}. Flags are written --key value, and lists --key '[a, b]'.")
        key = key_name(flag[2:])
        if not joined and (not words or words[0].startswith("--")):
            if key in _TEXT_FLAGS:
                raise GroupwiseError(f"{flag} needs a value.")
            yield key, True
            continue
        value = value if joined else words.pop(0)
        verbatim = key in _TEXT_FLAGS or (key == "stop_strings" and not value.startswith("["))
        yield key, value if verbatim else parse_yaml(value, flag)


def _located(name: str, folder: Path) -> str:
    return str(folder / name) if (folder / name).exists() else name


def _reward(name: str, folder: Path) -> Callable[..., Any]:
    file, _, function = name.rpartition(":")
    if not file:
        if name.lower() not in built_in.__all__:
            raise unknown_name("reward", name, [*built_in.__all__, "FILE.py:FUNCTION"])
        return getattr(built_in, name.lower())
    path = Path(_located(file, folder)).expanduser()
    if not path.is_file():
        raise GroupwiseError(f"There is no file {file!r} for the reward {name!r}, in {folder.absolute()} or here.")
    defined = {key: value for key, value in _run_file(path.resolve()).items() if callable(value)}
    if function not in defined:
        raise unknown_name(f"function in {file}:", function, defined)
    return defined[function]


@cache
def _run_file(path: Path) -> Mapping[str, Any]:
    sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    spec = spec_from_file_location(f"groupwise_recipe_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise GroupwiseError(f"{path.name} is not a Python file. A reward is named as FILE.py:FUNCTION.")
    module = sys.modules[spec.name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise GroupwiseError(f"Running {path.name} raised {type(error).__name__}: {error}") from error
    return vars(module)
