"""The argument classes, parser and helpers with which TRL's example scripts read their command line."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import BitsAndBytesConfig, HfArgumentParser

from groupwise.errors import GroupwiseError, optional_package
from groupwise.yaml_text import Keys, read_yaml


@dataclass
class ScriptArguments:
    """The dataset arguments of a TRL script. Only the script itself reads them."""

    dataset_name: str | None = None
    dataset_config: str | None = None
    dataset_train_split: str = "train"
    dataset_test_split: str = "test"
    dataset_streaming: bool = False
    ignore_bias_buffers: bool = False


@dataclass
class ModelConfig:
    """The model, LoRA and quantisation arguments of a TRL script.

    The script itself, `get_peft_config` and `get_quantization_config` read them.
    """

    model_name_or_path: str | None = None
    model_revision: str = "main"
    dtype: str | None = "float32"
    attn_implementation: str | None = None
    use_peft: bool = False
    lora_r: int = 16
    lora_alpha: int = 32
    lora_dropout: float = 0.05
    lora_target_modules: list[str] | None = None
    lora_target_parameters: list[str] | None = None
    lora_modules_to_save: list[str] | None = None
    lora_task_type: str = "CAUSAL_LM"
    use_rslora: bool = False
    use_dora: bool = False
    load_in_8bit: bool = False
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "nf4"
    use_bnb_nested_quant: bool = False
    bnb_4bit_quant_storage: str | None = None

    def __post_init__(self) -> None:
        if self.load_in_4bit and self.load_in_8bit:
            raise GroupwiseError("load_in_4bit and load_in_8bit contradict each other. Keep one.")
        match self.lora_target_modules:
            case [alone]:  # as text, peft takes it for a pattern, or for all-linear
                self.lora_target_modules = alone  # type: ignore[assignment]


def get_peft_config(model_args: ModelConfig) -> Any:
    """Returns the `LoraConfig` that `model_args` describes, or None without `use_peft`."""
    if not model_args.use_peft:
        return None
    prefixed = ("task_type", "r", "target_modules", "target_parameters", "modules_to_save")
    same = ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")
    return optional_package("peft", "peft").LoraConfig(
        **{name: getattr(model_args, f"lora_{name}") for name in prefixed},
        **{name: getattr(model_args, name) for name in same},
    )


def get_quantization_config(model_args: ModelConfig) -> Any:
    """Returns the `BitsAndBytesConfig` for `load_in_4bit` or `load_in_8bit`, or None if neither is set."""
    if not model_args.load_in_4bit:
        return BitsAndBytesConfig(load_in_8bit=True) if model_args.load_in_8bit else None
    names = {"compute_dtype": "dtype", "use_double_quant": "use_bnb_nested_quant"}
    names |= {name: f"bnb_4bit_{name}" for name in ("quant_type", "quant_storage")}
    return BitsAndBytesConfig(
        load_in_4bit=True, **{f"bnb_4bit_{theirs}": getattr(model_args, ours) for theirs, ours in names.items()}
    )


class TrlParser(HfArgumentParser):
    """An `HfArgumentParser` that also reads `--config FILE`.

    The file is YAML. Its keys become the defaults, which flags override, and its `env` sets environment variables.
    """

    def __init__(self, dataclass_types: Any = None, **kwargs: Any) -> None:
        kinds = list(dataclass_types) if isinstance(dataclass_types, Iterable) else [dataclass_types]
        kinds = [kind for kind in kinds if kind is not None]
        if clashing := [kind.__name__ for kind in kinds if "config" in kind.__dataclass_fields__]:
            raise GroupwiseError(f"{clashing[0]} has a field 'config', which --config would hide. Rename it.")
        super().__init__(kinds, **kwargs)

    def parse_args_and_config(
        self,
        args: Iterable[str] | None = None,
        return_remaining_strings: bool = False,
        fail_with_unknown_args: bool = True,
        separate_remaining_strings: bool = False,
    ) -> tuple[Any, ...]:
        """Parses the command line and any `--config` file, and returns one instance of each dataclass.

        Args:
            args: the words to parse, in place of `sys.argv[1:]`.
            return_remaining_strings: also returns a list of the words that no dataclass took, the file's first.
            fail_with_unknown_args: raises on an unknown key in the file, unless the remaining words are returned.
            separate_remaining_strings: returns the file's and the command line's remaining words as two lists.
        """
        words, unused = list(sys.argv[1:] if args is None else args), []
        if "--config" in words:
            place = words.index("--config")
            unused = self.set_defaults_with_config(**_read(words[place + 1 : place + 2], _actions_of(self)))
            del words[place : place + 2]
        if not return_remaining_strings:
            if unused and fail_with_unknown_args:
                raise GroupwiseError(
                    f"The config file has keys that nothing takes: {', '.join(unused[::2])}. Remove them."
                )
            return self.parse_args_into_dataclasses(words)
        *parsed, left = self.parse_args_into_dataclasses(words, return_remaining_strings=True)
        return (*parsed, unused, left) if separate_remaining_strings else (*parsed, unused + left)

    def set_defaults_with_config(self, **kwargs: Any) -> list[str]:
        """Sets the arguments' defaults. Returns the unknown keys and their values, as words of a command line."""
        actions = _actions_of(self)
        for action in actions:
            if action.dest in kwargs:
                action.default, action.required = kwargs[action.dest], False
        taken = {action.dest for action in actions}
        return [word for key, value in kwargs.items() if key not in taken for word in (f"--{key}", str(value))]


def _actions_of(parser: Any) -> list[Any]:
    """Returns a parser's argparse actions, including those of its subcommands."""
    commands = [
        each for action in parser._actions if isinstance(action.choices, dict) for each in action.choices.values()
    ]
    return [*parser._actions, *(action for command in commands for action in _actions_of(command))]


def _read(path: list[str], actions: list[Any]) -> dict[str, Any]:
    if not path:
        raise GroupwiseError("--config needs the path of a YAML file.")
    texts = {each.dest for each in actions if each.type is str or each.choices}
    choices = {each.dest for each in actions if "none" in (each.default, *(each.choices or ()))} | {"scale_rewards"}
    optional = {each.dest for each in actions if each.default is None} - choices
    keys = Keys(texts - {"scale_rewards", "resume_from_checkpoint"}, optional, choices)  # those two also take a bool
    config = read_yaml(Path(path[0]), keys)
    if not isinstance(config, dict) or not isinstance(variables := config.pop("env", {}), dict):
        raise GroupwiseError(f"{path[0]} must hold names with their values, and so must its env.")
    os.environ.update({name: str(value) for name, value in variables.items()})
    return config
