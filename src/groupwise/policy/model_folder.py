"""Which of a folder's files are a model's own, and the one routine that replaces them."""

import filecmp
import json
import re
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError

from groupwise.errors import CannotWrite, GroupwiseError
from groupwise.files import files_in, replace_files
from groupwise.policy.stored_base import BASE_FOLDER

# Left beside a new model, these would be read as part of it. Vocabularies and processors' files would not.
_OUTDATED = (
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model-?????-of-?????.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.bin", f"{BASE_FOLDER}/*.json", f"{BASE_FOLDER}/*.safetensors"),
    *("groupwise/manifest.json", "groupwise/*/state.json", "groupwise/*/shard-*.safetensors"),  # the drop-in's state
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_MARKS = ("config.json", "adapter_config.json", "tokenizer_config.json")


def holds_a_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in _MARKS)


def replace_model(folder: Path, write: Callable[[Path], object], *, adapter: bool) -> None:
    """Puts the files that `write` makes in place of the folder's model, and leaves its other files alone.

    If the process is killed or a write fails, the folder opens as the old model or as the new one.
    """

    def checked_write(new: Path) -> list[str]:
        _check_kind(folder, adapter)
        write(new)
        outdated = [str(file.relative_to(folder)) for pattern in _OUTDATED for file in folder.glob(pattern)]
        for name in () if holds_a_model(folder) else (*files_in(new), *outdated):
            if (folder / name).exists() and not ((new / name).exists() and filecmp.cmp(folder / name, new / name)):
                raise GroupwiseError(
                    f"{folder} holds no model, and saving would replace its {name}. Use another folder."
                )
        return outdated

    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. A model is saved to a folder.")
    try:
        replace_files(folder, checked_write)
    except Exception as error:
        # The tokenizers library and torch.save report a failed write without a class of their own.
        if isinstance(error, OSError | SafetensorError) or re.search(r"os error|inline_container", str(error)):
            raise CannotWrite(f"Cannot save the model to {folder}: {error}") from error
        raise


def _check_kind(folder: Path, adapter: bool) -> None:
    config = folder / "config.json"
    if config.exists() and not _is_a_models(config):
        raise GroupwiseError(f"{config} is not a model's, and a saved model needs that name. Use another folder.")
    # With both in a folder, from_pretrained would apply the adapter to the wrong weights.
    if (config if adapter else folder / "adapter_config.json").exists():
        raise GroupwiseError(f"{folder} holds {'a whole model' if adapter else 'an adapter'}. Use another folder.")


def _is_a_models(config: Path) -> bool:
    try:
        keys = json.loads(config.read_bytes()).keys()
    except (ValueError, AttributeError):
        return False
    return "model_type" in keys and bool(keys & {"transformers_version", "architectures"})
