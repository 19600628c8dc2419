"""Writes a trainer's arguments as a recipe that runs from anywhere, with copies of the Python files that it names."""

import os
import sys
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from groupwise import rewards as built_in
from groupwise.calling import name_of
from groupwise.config import TrainConfig
from groupwise.data.source import sources_of
from groupwise.envs.agents.agent import Agent
from groupwise.envs.agents.command import CommandAgent
from groupwise.envs.agents.verifiers import Verifiers
from groupwise.envs.open_env import OpenEnv
from groupwise.evaluation.sets import named_sets
from groupwise.files import files_in
from groupwise.model.loading import ModelSource
from groupwise.model.lora import lora_config
from groupwise.objective.estimators import ESTIMATORS
from groupwise.objective.objective import Objective
from groupwise.objective.presets import PRESETS
from groupwise.objective.surrogates import SURROGATES
from groupwise.provenance.files import is_users_file, with_neighbours
from groupwise.provenance.inputs import adapter_settings, located
from groupwise.provenance.secrets import (
    HIDDEN_IN_CODE,
    code_without_secrets,
    flags_without_secrets,
    is_secret,
    text_without_secrets,
)
from groupwise.recipe_files import origin_of, settings_of
from groupwise.redaction import Url, printable
from groupwise.reporting.run_folder import LOADED_MODEL, RECIPE
from groupwise.rollout.task import Task
from groupwise.yaml_text import dump_yaml

MISSING = "FILL IN: "  # starts a value that could not be written down, which `groupwise train` refuses

_IMPORTED = "code/imported.py"
_OF_THIS_FOLDER = ("output_dir", "run_name")
_OF_PEFT_ITSELF = ("peft_version", "peft_type", "base_model_name_or_path", "inference_mode", "auto_mapping", "revision")


class RecipeWriter:
    """Collects the files of one recipe, by their paths in the run folder, and notes of what it cannot hold."""

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self.files: dict[str, bytes] = {}
        self.notes: list[str] = []
        self._inputs, self._folders = inputs, dict[Path, str]()

    def write(self, task: Task, objective: Objective, config: TrainConfig, given: Mapping[str, Any]) -> None:
        """Fills `files` and `notes`. `given` has the trainer's arguments that the task does not."""
        pinned: dict[str, Any] = {}
        recipe = self._models(task.source, given, pinned)
        agent = task.agent.agent if task.agent else None
        implied = agent.data if isinstance(agent, Verifiers) else None
        for key in ("data", "conversations"):
            is_left_out = given[key] is None or given[key] is implied
            recipe[key] = None if is_left_out else self._data(key, given[key], self._inputs["data"])
        recipe["rewards"] = [self._function("reward", each.function) for each in task.scorer.rewards.values()]
        if (episodes := task.episodes) is not None:
            tools = episodes.toolbox
            recipe["tools"] = [
                self._function("tool", each) for name, each in tools.functions.items() if name not in tools.methods
            ]
            recipe["environment"] = episodes.environment and self._function("environment", episodes.environment)
        recipe["agent"] = agent and self._agent(agent)
        recipe["optimizer"] = given["optimizer"] and self._function("optimizer", given["optimizer"])
        recipe["evaluate"] = self._evaluation(given["evaluate"])
        recipe["objective"] = self._objective(objective, config)
        settings = _changed_fields(config, but=_OF_THIS_FOLDER) | {k: v for k, v in pinned.items() if v}
        settings |= {"resume_from": given["resume_from"]} if given["resume_from"] else {}
        recipe["config"] = self._plain("config", settings)
        self.notes += ["the callbacks"] * bool(given["callbacks"])

        header = ["Runs this run again, into a new folder: groupwise train recipe.yaml"]
        header += ["It does not hold:", *(f"- {note}" for note in self.notes)] * bool(self.notes)
        body = dump_yaml({key: value for key, value in recipe.items() if value})
        self.files[RECIPE] = ("".join(f"# {printable(line)}\n" for line in header) + body).encode()

    def _missing(self, what: str) -> str:
        self.notes.append(what)
        return MISSING + what

    def _models(self, source: ModelSource, given: Mapping[str, Any], pinned: dict[str, Any]) -> dict[str, Any]:
        recipe: dict[str, Any] = {}
        others = ((key, given[key], f"{key}_revision") for key in ("ref_model", "teacher"))
        for key, each, option in (("model", source, "revision"), *others):
            if each is None:
                continue
            record = self._inputs[key]
            recipe[key], pinned[option] = (
                record["name"] or self._missing(f"the {key}, which was made in memory"),
                record["revision"],
            )
            if isinstance(each, ModelSource) and each.is_loaded and record["name"]:
                self.notes.append(f"any change that the program made to the {key} after loading it")
        if (tokenizer := self._inputs["tokenizer"])["name"] is None or source.is_loaded:
            recipe["tokenizer"] = self._loaded_parts(source)
        elif source.has_another_tokenizer:
            recipe["tokenizer"], pinned["tokenizer_revision"] = tokenizer["name"], tokenizer["revision"]
        adapter = source.peft_config or source.adapter_config  # as it was given, since peft expands all-linear
        if adapter is not None and not source.is_saved_adapter:
            usual, settings = adapter_settings(lora_config({})), adapter_settings(adapter)
            own = {k: v for k, v in settings.items() if v != usual.get(k) and k not in _OF_PEFT_ITSELF}
            recipe["peft_config"] = self._plain("peft_config", {"r": adapter.r} | own)
        return recipe

    def _loaded_parts(self, source: ModelSource) -> str:
        """Stores the tokenizer and the model's config, which a program may have changed. Returns their folder."""
        with TemporaryDirectory() as folder:
            source.save_without_weights(Path(folder))
            self.files |= {f"{LOADED_MODEL}/{name}": Path(folder, name).read_bytes() for name in files_in(Path(folder))}
        return LOADED_MODEL

    def _data(self, key: str, data: Any, records: Any = ()) -> Any:
        if origin := origin_of(data):
            return self._copied(*origin)
        written = []
        for number, source in enumerate(sources_of(data)):
            keys = self._plain(key, _changed_fields(source, but=("data",)))
            if source.split is not None:
                place = located(source.data) if Path(source.data).is_dir() else os.fspath(source.data)
                keys |= {"revision": commit} if records and (commit := records[number]["revision"]) else {}
            elif source.is_named:
                place = located(source.data)
            elif origin := origin_of(source.data):
                place = self._copied(*origin)
            else:
                place = self._missing(f"the rows of {key}, which were in memory")
            written.append({"data": place} | keys if keys else place)
        return written[0] if len(written) == 1 else written

    def _evaluation(self, given: Any) -> Any:
        sets = {}
        for name, keys in named_sets(given).items():
            sets[name] = {"data": self._data("evaluate", keys.pop("data", None))}
            sets[name] |= {"vote": self._function("vote", vote)} if (vote := keys.pop("vote", None)) else {}
            sets[name] |= self._plain("evaluate", keys)
        return sets.get("", sets)

    def _objective(self, objective: Objective, config: TrainConfig) -> dict[str, Any]:
        """Returns the nearest preset, with the options that differ from it."""
        options = objective.options
        if options["max_completion_length"] == config.max_new_tokens:  # the trainer fills it in
            options["max_completion_length"] = None
        for key, registry in (("surrogate", SURROGATES), ("advantage_estimator", ESTIMATORS)):
            if (
                not (plugin := registry[options[key]]).built_in
                and Path(plugin.function.__code__.co_filename).parent not in self._folders
            ):
                self.notes.append(f"the {key} {options[key]!r}, which one of the recipe's Python files must register")
        written = []
        for name in PRESETS:
            if (usual := Objective.preset(name).options).keys() == options.keys():
                written.append({"preset": name} | {k: v for k, v in options.items() if v != usual[k]})
        return self._plain("objective", min(written, key=len, default={"preset": "grpo"} | options))

    def _agent(self, agent: Agent) -> Any:
        if isinstance(agent, Verifiers):
            own = {"id": agent.id, "python": agent.python, "max_tasks": agent.max_tasks}
            keys = {key: value for key, value in own.items() if value is not None}
            return {"verifiers": keys | self._plain("the agent", self._without_logins(agent.args))}
        if not isinstance(agent, CommandAgent):
            return self._function("agent", agent.definition)
        if (hidden := flags_without_secrets(tuple(agent.words))) != tuple(agent.words):
            return self._missing(f"the agent's command with its key: {' '.join(hidden)}")
        files = {word: Path(word).resolve() for word in agent.files}
        copies = {
            word: self._copied(path, "")[:-1] if path.suffix == ".py" else str(path) for word, path in files.items()
        }
        return {"command": [copies.get(word, word) for word in agent.words]}

    def _without_logins(self, value: Any, name: object = "") -> Any:
        """Returns a verifiers environment's arguments without the keys that a header or an address may hold."""
        if isinstance(value, Mapping):
            if name == "headers":
                return {key: self._missing(f"the header {key} of the agent") for key in value}
            return {key: self._without_logins(item, key) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._without_logins(item) for item in value]
        try:
            return Url(value) if name in ("base_url", "url") and isinstance(value, str) else value
        except ValueError:
            return self._missing(f"the {name} of the agent, which may be secret")

    def _function(self, kind: str, function: Any) -> Any:
        what = "the environment" if kind == "environment" else f"the {kind} {name_of(function)}"
        if origin := origin_of(function):
            name, settings = self._copied(*origin), settings_of(function)
            return name if settings is None else {name: self._plain(what, settings)}
        if any(function is getattr(built_in, name) for name in built_in.__all__):
            return function.__name__
        if made_by := getattr(function, "made_by", None):
            settings = dict(made_by.settings)
            for key in ("model", "tokenizer") if made_by.name == "reward_model" else ():
                if isinstance(settings.get(key), str | os.PathLike) and Path(settings[key]).is_dir():
                    settings[key] = located(settings[key])
            settings |= {"url": Url(settings["url"])} if "url" in settings else {}
            return {made_by.name: self._plain(what, settings)}
        if isinstance(function, OpenEnv):
            given = _changed_fields(function, but=("headers", "headers_env"))
            keys = self._plain(what, {k: self._function(k, v) if callable(v) else v for k, v in given.items()})
            if function.headers:  # any of them may be a key, whatever its name
                keys["headers"] = {name: self._missing(f"the header {name} of {what}") for name in function.headers}
            return {"openenv": keys | ({"headers_env": function.headers_env} if function.headers_env else {})}
        if (
            isinstance(function, partial)
            and not function.args
            and isinstance(name := self._function(kind, function.func), str)
        ):
            return name if name.startswith(MISSING) else {name: self._plain(what, function.keywords)}
        return self._imported(what, function)

    def _imported(self, what: str, function: Any) -> str:
        """Names a function by its module: a copy of the user's file, or an import from a package."""
        module, dotted = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__qualname__", "?")
        found: Any = module
        for name in dotted.split("."):
            found = getattr(found, name, None)
        if module is None or found is not function:
            return self._missing(f"{what}, which is not at the top level of a Python file")
        if module.__name__ in ("__main__", "__mp_main__"):
            return self._missing(
                f"{what}, which is in the program that starts the run, and not in a file that it imports"
            )
        file = getattr(module, "__file__", None)
        if file and is_users_file(file) and not module.__package__:
            return self._copied(Path(file), dotted)
        if is_users_file(file):
            self.notes.append(f"the package {module.__name__.partition('.')[0]}, from which it imports {what}")
        alias = module.__name__.replace(".", "_")
        lines = {
            *self.files.get(_IMPORTED, b"").splitlines(keepends=True),
            f"import {module.__name__} as {alias}\n".encode(),
        }
        self.files[_IMPORTED] = b"".join(sorted(lines))
        return f"{_IMPORTED}:{alias}.{dotted}"

    def _copied(self, file: Path, name: str) -> str:
        folder = self._folders.setdefault(file.parent, "code" + f"-{len(self._folders) + 1}" * bool(self._folders))
        for each in with_neighbours(file):
            if (path := f"{folder}/{each.path.relative_to(file.parent).as_posix()}") in self.files:
                continue
            if each.tree is None:
                note = f"{each.path.name}, which could not be read"
                self.notes += [note] * (note not in self.notes)
                continue
            self.files[path] = (hidden := code_without_secrets(each.text)).encode(each.encoding)
            self.notes += [f"what may be keys in {path}, where {HIDDEN_IN_CODE} stands"] * (hidden != each.text)
        return f"{folder}/{file.name}:{name}"

    def _plain(self, what: str, value: Any, name: object = "") -> Any:
        """Returns settings as YAML can hold them, without keys and without objects."""
        if isinstance(value, Mapping):
            return {key: self._plain(what, item, key) for key, item in value.items()}
        if name == "vllm_args" and (words := flags_without_secrets(value)) != value:
            return self._missing(f"vllm_args with its key: {' '.join(words)}")
        if isinstance(value, list | tuple):
            return [self._plain(what, item, name) for item in value]
        if isinstance(value, Url) and value.whole != value:
            return self._missing(f"the {name} of {what} with its login or query: {value}")
        if isinstance(value, os.PathLike):
            return located(value)
        if isinstance(value, str):
            text = "".join(value)  # of a subclass too, such as peft's enums
            has_a_key = is_secret(name, text) or text_without_secrets(text) != text
            return self._missing(f"the setting {name!r} of {what}, which may be secret") if has_a_key else text
        if value is None or type(value) in (bool, int, float):
            return value
        return self._missing(f"the setting {name!r} of {what}, which is a {type(value).__name__}")


def _changed_fields(settings: Any, but: tuple[str, ...] = ()) -> dict[str, Any]:
    given = (each for each in fields(settings) if each.name not in but)
    return {each.name: value for each in given if (value := getattr(settings, each.name)) != each.default}
