"""The processor of a vision-language model. Videos are not read, so torchvision is not needed."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from transformers import PROCESSOR_MAPPING, AutoProcessor
from transformers.utils import is_torchvision_available

from groupwise.checks import flag, whole
from groupwise.errors import GroupwiseError, optional_package, unknown_name

_WITHOUT_EFFECT = {"image_seq_length", "image_processor_type", "return_tensors", "device", "disable_grouping"}


def load_processor(name: str, config: Any) -> Any:
    optional_package("PIL", "vision")
    kind = PROCESSOR_MAPPING.get(type(config), None)
    if kind is None or "video_processor" not in kind.get_attributes() or is_torchvision_available():
        return AutoProcessor.from_pretrained(name)
    return without_video(kind).from_pretrained(name)


def without_video(kind: Any) -> Any:
    """Under the same name, which is what a saved processor records."""
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})


def configured(processor: Any, settings: Mapping[str, Any]) -> Any:
    """A copy, so that the settings are saved with the model. transformers would pass over a misspelt one."""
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
    # Some processors have defaults for a call, which would win over the image processor's own.
    for_calls = getattr(processor, "images_kwargs", None) or {}
    processor.images_kwargs = {name: settings.get(name, value) for name, value in for_calls.items()}
    return processor
