"""Resolves what a recipe names: files, sources, built-in rewards, and users' own code as FILE.py:NAME."""

import inspect
import os
import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from groupwise import rewards as built_in
from groupwise.calling import described
from groupwise.checks import mapping, text
from groupwise.data.files.shards import is_pattern, matches
from groupwise.data.source import Source
from groupwise.envs.agents.verifiers import Verifiers
from groupwise.envs.open_env import OpenEnv
from groupwise.errors import GroupwiseError, quoted, unknown_name
from groupwise.provenance.files import with_neighbours
from groupwise.provenance.secrets import HIDDEN_IN_CODE, hidden_lines
from groupwise.recipe_files import imported, origin_of, with_origin
from groupwise.yaml_text import key_name

_CODE = re.compile(r".+\.py:[\w.]+", re.IGNORECASE)


def section(name: str, value: Any) -> dict[str, Any]:
    return {key_name(key): item for key, item in mapping(name, {} if value is None else value).items()}


def located(name: str, folder: Path) -> str:
    return str(folder / name) if os.path.exists(folder / name) else name  # noqa: PTH110 - a name may be too long


def data(key: str, value: Any, folder: Path) -> Any:
    """Resolves a data entry: a file, FILE.py:NAME, the keys of a `Source`, or a list of these to mix."""
    if isinstance(value, list):
        return [each if isinstance(each, Source) else Source(each) for each in (data(key, v, folder) for v in value)]
    if isinstance(value, Mapping):
        keys = section(key, value)
        return _made(key, Source, keys | ({"data": data(key, keys["data"], folder)} if "data" in keys else {}))
    if not _CODE.fullmatch(text(key, value)):
        return str(folder / value) if is_pattern(value) and matches(folder / value) else located(value, folder)
    rows = _defined(value, folder)
    return as_named(_made(value, rows, {}), rows) if inspect.isroutine(rows) else rows


def as_named(value: Any, original: Any) -> Any:
    """Returns `value`, which the run folder's recipe will name as this one named `original`."""
    return with_origin(value, *origin) if (origin := origin_of(original)) else value


def functions(key: str, value: Any, folder: Path) -> list[Callable[..., Any]]:
    return [function(key, each, folder) for each in (value if isinstance(value, list) else [value])]


def function(key: str, value: Any, folder: Path) -> Callable[..., Any]:
    """Resolves `name` or `name: settings` to a callable. The name is a built-in's, or FILE.py:NAME."""
    if isinstance(value, Mapping) and len(value) != 1:
        raise GroupwiseError(
            f"Each of {key} is a name, or one name with its settings indented below it, not {quoted(value)}."
        )
    name, settings = next(iter(value.items())) if isinstance(value, Mapping) else (value, None)
    known = {
        "rewards": {each: getattr(built_in, each) for each in built_in.__all__},
        "environment": {"openenv": OpenEnv},
    }
    offered = known.get(key, {})
    if ":" in text(f"Each of {key}", name):
        found = _defined(name, folder)
    elif (found := offered.get(key_name(name))) is None:
        raise unknown_name(
            key.removesuffix("s"), name, [*offered, "FILE.py:CLASS" if key == "environment" else "FILE.py:FUNCTION"]
        )

    if found is OpenEnv or getattr(found, "makes_a_reward", False):
        first = next(iter(inspect.signature(found).parameters))
        keys = section(name, settings) if isinstance(settings, Mapping | None) else {first: settings}
        for each in keys.keys() & ({"action", "observation"} if found is OpenEnv else set()):
            keys[each] = _defined(keys[each], folder) if _CODE.fullmatch(text(each, keys[each])) else keys[each]
        if found is built_in.reward_model and isinstance(keys.get("model"), str):
            keys["model"] = located(keys["model"], folder)
        return _made(name, found, keys)
    if key in ("rewards", "tools") and _makes_callables(found) and (origin := origin_of(found)):
        keys = mapping(name, {} if settings is None else settings)
        return with_origin(_made(name, found, deepcopy(keys)), *origin, keys)
    if settings is None or not callable(found):
        return found
    _check_keys(name, inspect.signature(found).bind_partial, found, keys := mapping(name, settings))
    return partial(found, **keys)


def agent(key: str, value: Any, folder: Path) -> Any:
    """Resolves a function, a verifiers environment, or a command, whose words may name files beside the recipe."""
    if is_verifiers(value):
        return _verifiers(value, folder)
    if not (isinstance(value, Mapping) and "command" in section(key, value)):
        return function(key, value, folder)
    if len(value) > 1 or not isinstance(words := section(key, value)["command"], list):
        raise GroupwiseError(f"An agent's command is written {{command: [python, agent.py]}}, not {quoted(value)}.")
    is_a_file = [os.path.isfile(folder / str(word)) for word in words]  # noqa: PTH113 - a word may be too long
    return {"command": [(folder / w).absolute() if found else w for w, found in zip(words, is_a_file, strict=True)]}


def is_verifiers(value: Any) -> bool:
    """Returns whether a recipe's agent is a verifiers environment, which has data of its own."""
    return "verifiers" in map(key_name, value if isinstance(value, Mapping) else [value])


def _verifiers(value: Any, folder: Path) -> Verifiers:
    given = next(iter(value.values())) if isinstance(value, Mapping) and len(value) == 1 else None
    keys: dict[str, Any] = section("verifiers", given) if isinstance(given, Mapping) else {"id": given}
    if keys.get("id") is None:
        raise GroupwiseError(
            "A verifiers environment is written {verifiers: my-env}, or {verifiers: {id: my-env, python: DIR}} with "
            "its arguments beside the id."
        )
    if isinstance(keys.get("python"), str):
        keys["python"] = located(keys["python"], folder)
    return Verifiers(**keys)


def _makes_callables(found: Any) -> bool:
    return isinstance(found, type) and any("__call__" in vars(base) for base in found.__mro__)


def _made(name: str, maker: Callable[..., Any], keys: Mapping[str, Any]) -> Any:
    _check_keys(name, inspect.signature(maker).bind, maker, keys)
    try:
        return maker(**keys)
    except GroupwiseError:
        raise
    except Exception as error:
        raise GroupwiseError(f"{name} raised {described(error)}.") from error


def _check_keys(name: str, bind: Callable[..., Any], target: Callable[..., Any], keys: Mapping[str, Any]) -> None:
    try:
        bind(**keys)
    except TypeError as error:
        raise GroupwiseError(
            f"{name}: {error}. Its keys are: {', '.join(inspect.signature(target).parameters)}."
        ) from error


def _defined(name: str, folder: Path) -> Any:
    file, _, dotted = name.rpartition(":")
    path = Path(located(file, folder)).expanduser()
    if not path.is_file():
        raise GroupwiseError(f"There is no file {file!r} for {name!r}, in {folder.absolute()} or here.")
    found = _run_file(path.resolve())
    for part in dotted.split("."):
        if part not in dir(found):
            raise unknown_name(f"name in {file}:", part, [each for each in dir(found) if not each.startswith("_")])
        found = getattr(found, part)
    return with_origin(found, path.resolve(), dotted)


def _run_file(path: Path) -> Any:
    if path.suffix.lower() != ".py":
        raise GroupwiseError(f"{path.name} is not a Python file. Your own code is named as FILE.py:NAME.")
    for each in with_neighbours(path):
        if each.tree and (lines := hidden_lines(each.tree)):
            raise GroupwiseError(
                f"{each.path} has {HIDDEN_IN_CODE} on line {' and '.join(map(str, lines))}, since a run folder's copy "
                "leaves out what may be a key. Put the value back there, or read it from os.environ."
            )
    try:
        return imported(path)
    except Exception as error:
        raise GroupwiseError(f"Running {path.name} raised {type(error).__name__}: {error}") from error
