"""The processor of a vision-language model. Videos are not read, so torchvision is not needed."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from transformers import PROCESSOR_MAPPING, AutoProcessor
from transformers.utils import is_torchvision_available

from groupwise.errors import optional_package, unknown_name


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
    known = [*of_images, *processor.image_processor.valid_kwargs.__annotations__]
    own = [name for name, value in processor.to_dict().items() if isinstance(value, int | float)]
    for name, value in settings.items():
        if name in own:
            setattr(processor, name, value)
        elif name in known:
            of_images[name] = value
        else:
            raise unknown_name("key of processor_kwargs", name, sorted({*known, *own}))
    processor.image_processor = type(processor.image_processor).from_dict(of_images)
    return processor
