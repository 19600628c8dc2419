"""What both trainers get for the `vision` workload."""

from random import Random
from typing import Any

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SIDE = 512


def picture_row(number: int) -> dict[str, Any]:
    from PIL import Image, ImageDraw

    random, image = Random(number), Image.new("RGB", (_SIDE, _SIDE), "white")
    for _ in range(5):
        colour = tuple(random.choices(range(256), k=3))
        ImageDraw.Draw(image).circle(random.choices(range(_SIDE), k=2), random.randint(20, 90), colour)
    return {"prompt": [{"role": "user", "content": "Describe this picture in detail."}], "image": image}


def vision_processor() -> Any:
    """One tile a picture. The default is 17, whose activations for one row exceed the memory cap."""
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(VISION_MODEL, do_image_splitting=False, padding_side="left")
