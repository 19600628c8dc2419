"""Loads a model with its config, tokenizer, image processor and LoRA adapter, and checks that it can be trained.

The config, tokenizer and processor load first, so that input is checked before the weights are read.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    PROCESSOR_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.utils import cached_file, has_file, is_torchvision_available, logging

from groupwise.checks import flag, whole
from groupwise.errors import GroupwiseError, optional_package, unknown_name, warn
from groupwise.model import lora
from groupwise.model.adapter_base import StoredBase
from groupwise.model.deferred.adapters import why_it_needs_the_base, with_adapter
from groupwise.model.deferred.layers import read_all_but_the_layers
from groupwise.model.deferred.parameters import CannotDefer
from groupwise.model.deferred.pretrained import defer_to_files
from groupwise.model.lora import AdapterParts, InitialLora, initial_lora
from groupwise.model.precision import Precision, cast_weights
from groupwise.model.sizes import ModelSizes
from groupwise.model.vision import has_vision, text_model

NEEDS_AN_ADAPTER = "A quantised model's weights cannot be trained. Give peft_config, to train an adapter."

_WITHOUT_EFFECT = {"image_seq_length", "image_processor_type", "return_tensors", "device", "disable_grouping"}
_VIDEO_FILE, _PROCESSOR_FILE = "video_preprocessor_config.json", "processor_config.json"


class ModelSource:
    """A model to train, given as a hub id, a folder, a saved adapter or a loaded model.

    The config, tokenizer and processor are read at once. The weights are not read until `load`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        peft_config: Any = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        *,
        trust_remote_code: bool = False,
        load_in_4bit: bool = False,
        revision: str | None = None,
        tokenizer_revision: str | None = None,
    ) -> None:
        _check_revision("revision", revision, model)
        self.trust_remote_code, self.load_in_4bit = trust_remote_code, load_in_4bit
        self._loaded: Any = None
        self._base: StoredBase | None = None  # of a saved adapter
        self.revision, self.has_another_tokenizer = revision, tokenizer is not None or tokenizer_revision is not None
        self.peft_config = None if peft_config is None else lora.lora_config(peft_config)
        inner = lora.unwrapped(model)
        if isinstance(model, str | os.PathLike):
            self.name = os.path.expanduser(model)  # noqa: PTH111 - a hub id is not a path
            self.config, self._base = read_config(self.name, trust_remote_code, revision)
            if tokenizer is None:
                base = self._base if self._base and not has_file(self.name, "tokenizer_config.json", revision) else None
                tokenizer, own_revision = (base.name, base.revision) if base else (self.name, revision)
                tokenizer_revision = tokenizer_revision or own_revision
        elif isinstance(inner, PreTrainedModel) and inner.can_generate() and not inner.config.is_encoder_decoder:
            self._loaded, self.config, self.name = model, inner.config, inner.name_or_path or type(inner).__name__
            if inner is not model:
                lora.lora_config(model.active_peft_config)
            if tokenizer is None:
                raise GroupwiseError("A model that is already loaded needs tokenizer=... as well.")
        else:
            raise GroupwiseError(
                f"model must be a hub id, a folder or a transformers causal language model, not {type(model).__name__}."
            )
        if self.peft_config is not None and (self._base or hasattr(inner, "peft_config")):
            raise GroupwiseError("This model has an adapter already, which is trained further. Remove peft_config.")
        if load_in_4bit and self._loaded is not None:
            raise GroupwiseError("load_in_4bit has no effect on a model that is already loaded. Give its name instead.")
        if load_in_4bit:
            optional_package("bitsandbytes", "4bit")
        self.stored_base = self._base or StoredBase(self.name if self._loaded is None else inner.name_or_path, revision)
        _check_revision("tokenizer_revision", tokenizer_revision, tokenizer)
        self.tokenizer_name = os.fspath(tokenizer) if isinstance(tokenizer, str | os.PathLike) else None
        self.tokenizer_revision, hub = (
            tokenizer_revision,
            {"trust_remote_code": trust_remote_code, "revision": tokenizer_revision},
        )
        self.initial_lora: dict[str, InitialLora] = {}
        self.processor, why_not = _processor(tokenizer, self.config, processor_kwargs, hub)
        self.tokenizer = _tokenizer(self.processor.tokenizer if self.processor else tokenizer, hub)
        if self.processor and self.processor.chat_template:
            self.tokenizer.chat_template = self.processor.chat_template
        self._unread: dict[str, Any] = {}  # the settings of processors that were not loaded, by file name
        if has_vision(self.config) and self.tokenizer_name is not None:
            self._unread = _unread_settings(self.tokenizer_name, tokenizer_revision, self.processor)
        if template := self._unread.pop("chat_template.json", {}).get("chat_template"):
            self.tokenizer.chat_template = template
        if why_not:
            warn(f"{self.name!r} can be trained on text only, because its processor does not load. {why_not}")

    @property
    def context_length(self) -> int | None:
        """Returns the most tokens that a sequence may have, or None if the config sets no limit."""
        return context_length_of(self.config)

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    @property
    def is_saved_adapter(self) -> bool:
        return self._base is not None

    @property
    def is_quantised(self) -> bool:
        return self.load_in_4bit or getattr(self.config, "quantization_config", None) is not None

    @property
    def adapter_config(self) -> Any:
        """Returns the config of the new, saved or loaded adapter, or None if all of the model is trained."""
        if self._loaded is not None and lora.has_adapter(self._loaded):
            return self._loaded.peft_config[lora.active_adapter(self._loaded)]
        return lora.saved_config(self.name, self.revision) if self._base else self.peft_config

    @property
    def loaded_dtype(self) -> torch.dtype | None:
        """Returns the dtype of a model that was given already loaded."""
        return None if self._loaded is None else self._loaded.dtype

    @property
    def why_it_is_loaded_whole(self) -> str | None:
        """Returns why `load_deferred` cannot work, as far as that is known without opening the weights' files."""
        if self._loaded is not None:
            return "it was given already loaded, and not as a folder or a hub id"
        if self.is_quantised:
            return "it is quantised"
        return why_it_needs_the_base(self.adapter_config, is_new=self._base is None)

    def sizes(self) -> ModelSizes:
        """Returns the model's sizes, without reading its weights."""
        sizes = ModelSizes.of(self.outline())
        return sizes.in_4_bits() if self.load_in_4bit else sizes

    def outline(self) -> Any:
        """Returns the model with its adapter, on the meta device unless it was given loaded."""
        if self._loaded is not None:
            return self._loaded
        return meta_model(self.config, self.adapter_config, self.trust_remote_code)

    def device(self) -> torch.device | None:
        """Returns the accelerator that a loaded model is already on, or None."""
        return self._loaded.device if self._loaded is not None and self._loaded.device.type != "cpu" else None

    def save_tokenizer(self, folder: Path) -> None:
        """Writes the tokenizer or the processor, with the settings of any part of that which could not be loaded."""
        (self.processor or self.tokenizer).save_pretrained(folder)
        for name, settings in self._unread.items():
            (folder / name).write_text(json.dumps(settings, indent=2), encoding="utf-8")

    def save_without_weights(self, folder: Path) -> None:
        """Writes the tokenizer and, of a model that was given loaded, the config."""
        self.save_tokenizer(folder)
        self.config.to_json_file(folder / "config.json")
        if self._loaded is not None:
            self._loaded.generation_config.to_json_file(
                folder / "generation_config.json", keys_to_pop=["compile_config"]
            )

    def load(self, device: torch.device, precision: Precision, seed: int = 0, is_trained: bool = True) -> Any:
        """Returns the model on `device`. With an adapter, that is peft's wrapper.

        `seed` fixes a new adapter's initial weights. Without `is_trained`, all the weights count as frozen.
        """
        model = self._read(device, precision) if self._loaded is None else self._loaded
        self._check_vocabulary(model)
        if self.peft_config is not None:
            model = _with_new_adapter(model, self.peft_config, seed)
        return self._placed(model, device, precision, is_trained)

    def load_deferred(self, device: torch.device, precision: Precision, seed: int = 0, is_trained: bool = True) -> Any:
        """Does what `load` does, but leaves the decoder layers' matrices in their files, or raises `CannotDefer`."""
        if cause := self.why_it_is_loaded_whole:
            raise CannotDefer(cause)
        with _explaining_errors("model", self.name), quiet_transformers():
            with torch.device("meta"):
                options = {"dtype": precision.frozen, "trust_remote_code": self.trust_remote_code}
                model = auto_class(self.config).from_config(deepcopy(self.config), **options)
            defer_to_files(model, self.stored_base.name, revision=self.stored_base.revision)
            read_all_but_the_layers(model)
            self._check_vocabulary(model)
            if self._base:
                model = with_adapter(model, lambda base: lora.with_saved_adapter(base, self.name, self.revision))
        if self.peft_config is not None:
            model = with_adapter(model, lambda base: _with_new_adapter(base, deepcopy(self.peft_config), seed))
        self.stored_base.read_as = precision.frozen
        return self._placed(model, device, precision, is_trained)

    def _check_vocabulary(self, model: Any) -> None:
        if self.tokenizer.vocab_size > (embedded := len(model.get_input_embeddings().weight)):
            raise GroupwiseError(
                f"The tokenizer has {self.tokenizer.vocab_size:,} tokens and the model {embedded:,}. "
                "Use the model's own tokenizer."
            )

    def _placed(self, model: Any, device: torch.device, precision: Precision, is_trained: bool) -> Any:
        for layer in model.modules():
            # In eval mode, bitsandbytes would repack the weights for a kernel that has no backward pass.
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False
        if not is_trained and precision.frozen == torch.bfloat16 and not lora.has_adapter(model):
            model.requires_grad_(False)
        cast_weights(model, device, precision.frozen)
        if lora.has_adapter(model):
            self.initial_lora = initial_lora(model)
            config = model.peft_config[lora.active_adapter(model)]
            if self._loaded is None and config.layer_replication:  # its layers are not those of the stored base
                self.stored_base.remember(AdapterParts.of(model).base)
        return model

    def _read(self, device: torch.device, precision: Precision) -> Any:
        options: dict[str, Any] = {"dtype": precision.frozen, "trust_remote_code": self.trust_remote_code}
        if self.load_in_4bit and getattr(self.config, "quantization_config", None) is None:
            options["quantization_config"] = BitsAndBytesConfig(  # QLoRA's settings
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=torch.bfloat16 if precision.bf16 else torch.float32,
            )
        if self.is_quantised:
            options["device_map"] = device
        with _explaining_errors("model", self.name), quiet_transformers():
            model, found = auto_class(self.config).from_pretrained(
                self.stored_base.name, revision=self.stored_base.revision, output_loading_info=True, **options
            )
            if found["missing_keys"]:
                name = self._base.name if self._base else self.name
                raise GroupwiseError(
                    f"{name!r} has no weights for {min(found['missing_keys'])}, which would be "
                    "random. Use a whole language model. To train it as it is, load it yourself and pass the model."
                )
            if (self._base or self.peft_config is not None) and "quantization_config" not in options:
                self.stored_base.remember(model)
            return lora.with_saved_adapter(model, self.name, self.revision) if self._base else model


def read_config(name: str, trust_remote_code: bool, revision: str | None) -> tuple[Any, StoredBase | None]:
    """Returns the config of a model, or of a saved adapter's base model together with that base."""
    with _explaining_errors("model", name, revision):
        base = lora.base_of(name, revision)
    place, revision = (base.name, base.revision) if base else (name, revision)
    with _explaining_errors("base model" if base else "model", place, revision):
        config = AutoConfig.from_pretrained(place, revision=revision, trust_remote_code=trust_remote_code)
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not has_vision(config) and not has_own_code:
        raise GroupwiseError(f"{name!r} is a {config.model_type} model, not a causal language model.")
    return config, base


def context_length_of(config: Any) -> int | None:
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length its frequencies follow the longest row, so a row's log-probs would depend on its batch.
        return rope["original_max_position_embeddings"]
    limit = getattr(config, "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def hub_commit(name: str, revision: str | None, file: str) -> str | None:
    """Returns the commit from which a file of a hub model was downloaded, or None if the cache does not have it."""
    with suppress(ValueError):  # it is no hub id
        if isinstance(path := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(path).parent.name
    return None


def _check_revision(option: str, revision: str | None, given: Any) -> None:
    if revision is not None and (not isinstance(given, str) or Path(given).expanduser().is_dir()):
        raise GroupwiseError(f"{option} is for what is loaded from the hub. Remove it for a folder or a loaded object.")


def meta_model(config: Any, adapter_config: Any, trust_remote_code: bool) -> Any:
    """Builds a model and its adapter on the meta device, where its weights have shapes and take no memory."""
    with _explaining_errors("model", config.name_or_path), torch.device("meta"):
        model = auto_class(config).from_config(deepcopy(config), trust_remote_code=trust_remote_code)
        if adapter_config is None:
            return model
        adapter_config = deepcopy(adapter_config)
        adapter_config.init_lora_weights, adapter_config.inference_mode = True, False  # other ways read the weights
        adapter_config.base_model_name_or_path = None
        return _with_new_adapter(model, adapter_config, 0)


def _with_new_adapter(model: Any, config: Any, seed: int) -> Any:
    """Adds an adapter. It leaves out an encoder in which a target's name is that of a wrapper, as in Gemma 4's.

    peft would refuse the model, although the names suit its language model.
    """
    targets, wrappers = config.target_modules, []
    if has_vision(model.config) and isinstance(targets, set):
        of_text = set(text_model(model).modules())
        wrappers = [
            name
            for name, module in model.named_modules()
            if name.rpartition(".")[2] in targets and module not in of_text and hasattr(module, "linear")
        ]
    if wrappers:
        config, given = deepcopy(config), config.exclude_modules or ()
        patterns = [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(given)]
        encoders = sorted({".".join(name.split(".")[:2]) for name in wrappers})
        config.exclude_modules = "|".join([*patterns, *(rf"{re.escape(name)}\..*" for name in encoders)])
    return lora.with_new_adapter(model, config, seed)


def auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if has_vision(config) else AutoModelForCausalLM


def check_trainable(model: Any) -> None:
    """Refuses a model that has nothing to train, would lose trained weights on saving, or is quantised without LoRA."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        fix = (
            "Load its adapter with is_trainable=True, or pass the adapter's folder as the model"
            if hasattr(model, "peft_config")
            else "Call model.requires_grad_(True)"
        )
        raise GroupwiseError(f"No parameter of the model requires a gradient. {fix}.")
    if unsaved := lora.unsaved_parameters(model):
        raise GroupwiseError(
            f"{unsaved[0]} would be trained, and lost when the adapter is saved. Freeze the base model, or name that "
            "module in modules_to_save."
        )
    if getattr(model, "is_quantized", False) and not hasattr(model, "peft_config"):
        raise GroupwiseError(NEEDS_AN_ADAPTER)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides transformers' progress bars within the block, since they would litter a log file."""
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def _processor(given: Any, config: Any, settings: Mapping[str, Any] | None, hub: Mapping[str, Any]) -> tuple[Any, str]:
    """Returns the configured processor, or None for a text model or a vision model that is given a bare tokenizer.

    If a named one does not load, it returns None and the reason, since a run on text does not need it.
    """
    if has_vision(config) and isinstance(given, str | os.PathLike):
        try:
            with _explaining_errors("processor", os.fspath(given)):
                given = load_processor(os.fspath(given), config, **hub)
        except (GroupwiseError, ImportError) as error:
            reason = " ".join(str(error).split())
            if isinstance(error, ImportError) and isinstance(error.__cause__, ModuleNotFoundError):
                reason += f" {error.__cause__}."  # transformers' own message does not name the missing package
            if settings:
                raise GroupwiseError(f"processor_kwargs needs the processor, which does not load. {reason}") from error
            return None, reason
    if has_vision(config) and isinstance(given, ProcessorMixin):
        return configured(given, settings or {}), ""
    if settings:
        raise GroupwiseError("processor_kwargs has no effect without a vision model and its processor. Remove it.")
    return None, ""


def _unread_settings(name: str, revision: str | None, processor: Any) -> dict[str, Any]:
    """Returns those files of a vision model's processor that `processor` lacks, since other programs need them."""

    def read(file: str) -> Any:
        try:
            path: Any = cached_file(name, file, revision=revision)
        except OSError:
            return None
        with _explaining_errors("processor", name):
            return json.loads(Path(path).read_bytes()) if path else None

    found = {}
    if processor is None:
        found = {
            file: read(file)
            for file in (_PROCESSOR_FILE, "preprocessor_config.json", _VIDEO_FILE, "chat_template.json")
        }
    elif "video_processor" not in processor.get_attributes():
        found = {_VIDEO_FILE: (read(_PROCESSOR_FILE) or {}).get("video_processor") or read(_VIDEO_FILE)}
    return {file: settings for file, settings in found.items() if settings}


def _tokenizer(tokenizer: Any, hub: Mapping[str, Any]) -> PreTrainedTokenizerBase:
    if isinstance(tokenizer, str | os.PathLike):
        with _explaining_errors("tokenizer", os.fspath(tokenizer), hub["revision"]):
            tokenizer = AutoTokenizer.from_pretrained(tokenizer, **hub)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise GroupwiseError(f"tokenizer must be a hub id, a folder or a tokenizer, not {type(tokenizer).__name__}.")
    return tokenizer


@contextmanager
def _explaining_errors(kind: str, name: str, revision: str | None = None) -> Iterator[None]:
    """Turns an error in loading `name` into a `GroupwiseError` that gives the likely cause."""
    try:
        yield
    except GroupwiseError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        detail = str(error).strip().partition("\n")[0]
        if isinstance(error, SafetensorError):
            cause = f"Its weights are damaged, cut short or only Git LFS pointers. Fetch them again. ({detail})"
        elif "trust_remote_code" in str(error):
            cause = "It comes with Python code of its own. If you trust that code, set trust_remote_code to true."
        elif Path(name, "run.json").exists():
            cause = (
                f"It is a run's folder. A run of the command saves its model to {Path(name, 'model')}. To train the "
                f"run further, keep its own model and set resume_from to {name}."
            )
        elif Path(name).name == "checkpoints" or any(
            each.match("checkpoints/step-*") for each in (Path(name), Path(name).parent)
        ):
            cause = _of_a_checkpoint(Path(name))
        elif Path(name).is_dir():
            cause = f"The folder does not hold one that transformers can read: {detail}"
        elif kind == "base model" and Path(name).is_absolute():
            cause = (
                "If it has moved, put its new place in base_model_name_or_path of the adapter's adapter_config.json."
            )
        elif not isinstance(error, OSError):
            cause = detail
        else:
            cause = (
                "It is not a folder, and the Hugging Face hub did not provide it. Check the spelling, "
                "the network and, for a private or gated model, that you are logged in."
            )
        raise GroupwiseError(
            f"Cannot load the {kind} {name!r}{f' at revision {revision!r}' * bool(revision)}. {cause}"
        ) from error


def _of_a_checkpoint(path: Path) -> str:
    run = next(each.parent for each in (path, *path.parents) if each.name == "checkpoints")
    step = next((part.removeprefix("step-") for part in reversed(path.parts) if part.startswith("step-")), None)
    named, flag = (f"{run}:{step}", f" --step {step}") if step else (run, "")
    return (
        f"It is a checkpoint, not a model. To train it further, keep the run's own model and set resume_from to "
        f"{named}. To make a model of it, run: groupwise export {run} OUT{flag}"
    )


def load_processor(name: str, config: Any, trust_remote_code: bool = False, revision: str | None = None) -> Any:
    """Loads a vision model's processor. Without torchvision or settings for it, its video processor is left out."""
    optional_package("PIL", "vision")
    kind = PROCESSOR_MAPPING.get(type(config), None)
    load_whole = partial(AutoProcessor.from_pretrained, name, revision=revision, trust_remote_code=trust_remote_code)
    if kind is None or "video_processor" not in kind.get_attributes():
        return load_whole()
    if is_torchvision_available():
        with suppress(OSError):  # a processor that was saved without torchvision may have no settings for video
            return load_whole()
    return without_video(kind).from_pretrained(name, revision=revision)


def without_video(kind: Any) -> Any:
    """Returns a subclass of a processor class that has no video processor.

    It keeps the class's name, which is what a saved processor records.
    """
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    return type(kind.__name__, (kind, _WithoutVideo), {"get_attributes": classmethod(lambda _: parts)})


class _WithoutVideo(ProcessorMixin):
    """Gives None to a processor class that demands a video processor, and drops it when that class passes it on."""

    def __init__(self, *args: Any, video_processor: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    @classmethod
    def get_processor_dict(cls, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        settings, unused = super().get_processor_dict(*args, **kwargs)
        return settings | {"video_processor": None}, unused


def configured(processor: Any, settings: Mapping[str, Any]) -> Any:
    """Returns a copy of the processor with `settings` applied, so that they are saved with the model.

    An unknown setting is an error, where transformers would ignore it.
    """
    processor = deepcopy(processor)
    of_images = processor.image_processor.to_dict()
    own = ["image_seq_len"] * hasattr(processor, "image_seq_len")
    known = {*of_images, *processor.image_processor.valid_kwargs.__annotations__} - _WITHOUT_EFFECT
    for name, value in settings.items():
        if name in own:
            setattr(processor, name, whole(at_least=1)(name, value))
        elif name in known:
            of_images[name] = flag(name, value) if name.startswith("do_") else value
        else:
            raise unknown_name("key of processor_kwargs", name, sorted({*known, *own}))
    try:
        processor.image_processor = type(processor.image_processor).from_dict(of_images)
    except (TypeError, ValueError) as error:
        raise GroupwiseError(f"The processor refuses processor_kwargs: {error}") from error
    _set_for_calls(processor, settings)
    return processor


def _set_for_calls(processor: Any, settings: Mapping[str, Any]) -> None:
    """Puts `settings` into the processor's defaults for a call, which would win over the image processor's own."""

    def replaced(defaults: Mapping[str, Any]) -> dict[str, Any]:
        return {name: settings.get(name, value) for name, value in defaults.items()}

    processor.images_kwargs = replaced(getattr(processor, "images_kwargs", None) or {})
    kind: Any = processor.valid_processor_kwargs  # transformers 5.17 keeps them in this class, which processors share
    defaults = getattr(kind, "_defaults", {})
    if settings.keys() & (of_images := defaults.get("images_kwargs", {})):
        own = {"_defaults": defaults | {"images_kwargs": replaced(of_images)}}
        processor.valid_processor_kwargs = type(kind)(kind.__name__, (kind,), own)
