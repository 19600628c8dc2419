"""A picture gives the same inputs however a row holds it, and a bad one is named before the weights load."""

import json
from io import BytesIO

import datasets
import pytest
from PIL import Image

from groupwise import GroupwiseError
from groupwise.data.image_inputs import ImageEncoder
from groupwise.data.prompts import PromptEncoder
from tests.data.reading import feed
from tests.rollout.test_conversations import stored
from tests.tiny import Echo, tiny_trainer, vowels
from tests.tiny_vision import FIRST, VISION, own_inputs, picture

PROCESSOR = VISION["qwen2_5_vl"]()[1]
PROCESSOR.tokenizer.chat_template = PROCESSOR.chat_template
TEXT = {"type": "text", "text": "say:"}


def first(data):
    encode = PromptEncoder(PROCESSOR.tokenizer, image_encoder=ImageEncoder(PROCESSOR, [FIRST]))
    return feed(data, encode).first


def encoded(image, **options):
    image.save(file := BytesIO(), "PNG", **options)
    return file.getvalue()


def chat(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_every_way_to_give_a_picture(tmp_path):
    (tmp_path / "pictures").mkdir()
    (path := tmp_path / "pictures/a.png").write_bytes(data := encoded(picture(0)))
    turned = Image.Exif()
    turned[0x0112] = 6
    cells = [picture(0), picture(0).convert("RGBA"), data, path, str(path), {"bytes": data, "path": None}, [path]]
    cells.append(encoded(picture(0).rotate(90, expand=True), exif=turned))
    rows = [{"prompt": "say:", column: cell} for cell in cells for column in ("image", "Images")]
    rows += [{"prompt": chat({"type": "image", key: str(path)}, TEXT)} for key in ("image", "path")]
    rows += [{"prompt": chat({"type": "image"}, TEXT), "image": data}, {"prompt": chat(TEXT), "image": data}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "say:", "image": "pictures/a.png"}))
    (tmp_path / "a.csv").write_text("prompt;Image\r\nsay:;pictures\\a.png \r\n")
    (tmp_path / "a.tsv").write_text("prompt\timages\nsay:\t['pictures/a.png']\n")
    dataset = datasets.Dataset.from_list([{"prompt": chat({"type": "image"}, TEXT), "image": picture(0)}])
    dataset.to_parquet(tmp_path / "a.parquet")

    sources = [*([row] for row in rows), *tmp_path.glob("a.*"), dataset, iter(rows)]
    prompts = list(map(first, sources))
    want = own_inputs(PROCESSOR, {"prompt": "say:", "images": [picture(0)]})
    assert {prompt.token_ids for prompt in prompts} == {tuple(want["input_ids"][0].tolist())}
    assert all(prompt.images.inputs["pixel_values"].equal(want["pixel_values"]) for prompt in prompts)
    assert len({prompt.images for prompt in prompts}) == 1
    assert first([{"prompt": "say:", "image": picture(1)}]).images != prompts[0].images


@pytest.mark.parametrize("mark", ["<image>", "<|image_pad|>", "<|vision_start|><|image_pad|><|vision_end|>"])
def test_a_mark_in_the_text_says_where_each_picture_goes(mark):
    image, images = {"type": "image"}, [picture(0), picture(1)]
    want = first([{"prompt": chat(TEXT, image, {"type": "text", "text": " or "}, image), "images": images}])
    for prompt in (f"say:{mark} or {mark}", [{"from": "human", "value": f"say:{mark} or {mark}"}]):
        got = first([{"prompt": prompt, "images": [{"bytes": encoded(each)} for each in images]}])
        assert (got.token_ids, got.images) == (want.token_ids, want.images)


def test_a_bad_picture_far_down_a_file_is_named_at_the_start():
    good = [{"prompt": "a", "image": ""}] * 299 + [{"prompt": "a", "image": encoded(picture(0))}]
    for cell, message in (("missing.png", "there is no picture"), (encoded(picture(0))[:200], "a picture is damaged")):
        with pytest.raises(GroupwiseError, match=f"row 301: {message}"):
            first([*good, {"prompt": "a", "image": cell}])


@pytest.mark.parametrize("cell", [None, "", [], float("nan")], ids=repr)
def test_an_empty_cell_is_no_picture(cell):
    prompt = first([{"prompt": "say:", "image": cell}])
    assert list(prompt.token_ids) == own_inputs(PROCESSOR, {"prompt": "say:", "images": []})["input_ids"][0].tolist()


def test_sixteen_bits_are_scaled_to_eight():
    deep, usual = Image.new("I;16", (16, 16), 100 * 257), Image.new("L", (16, 16), 100)
    assert first([{"prompt": "a", "image": encoded(deep)}]).images == first([{"prompt": "a", "image": usual}]).images


@pytest.mark.parametrize("cell", [picture(0), "cat.png", ["cat.png"]])
def test_pictures_in_a_column_of_another_name_are_refused(cell):
    with pytest.raises(GroupwiseError, match="picture in 'photo', which the model would not be shown. Name the column"):
        first([{"prompt": "a", "photo": cell}])


def test_what_is_transparent_is_white():
    clear, white = Image.new("RGBA", (16, 16)), Image.new("RGB", (16, 16), "white")
    assert first([{"prompt": "a", "image": clear}]).images == first([{"prompt": "a", "image": white}]).images


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "missing.png"}, "there is no picture 'missing.png'"),
        ({"image": "https://example.com/a.png"}, "none is fetched"),
        ({"image": b"text"}, "damaged"),
        ({"image": encoded(picture(0))[:200]}, "damaged"),
        ({"image": encoded(Image.new("1", (9000, 9000)))}, "may have 80,000,000 pixels"),
        ({"image": 7}, "must be a path, bytes or a PIL image"),
        ({"image": picture(0), "images": [picture(1)]}, "Keep one column"),
        ({"prompt": chat({"type": "image"}, TEXT)}, r"0 picture\(s\) in its columns, and 1 empty"),
        ({"prompt": chat({"type": "video", "path": "a.mp4"})}, "must have the type text or image"),
        ({"prompt": "<image><image> say:", "image": picture(0)}, r"1 picture\(s\) in its columns, and 2 empty"),
        ({"prompt": "<|image_pad|> say:"}, "and no picture"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_at_the_start(row, message):
    with pytest.raises(GroupwiseError, match=f"row 2.*{message}"):
        first([{"prompt": "fine"}, {"prompt": "say:"} | row])


def test_a_text_model_may_have_pictures_that_a_reward_or_environment_reads():
    class Drawing(Echo):
        def reset(self, image):
            return f"{image.width} wide"

    data = [{"prompt": "a", "image": picture(0)}]
    assert tiny_trainer(data=data, rewards=lambda completion, image: image.width).train()[0]["reward"] > 1
    assert tiny_trainer(data=data, environment=Drawing, steps=1).train()[0]["episodes/failed"] == 0


def test_a_text_model_does_not_drop_pictures_in_silence(recwarn):
    tiny_trainer(data=[{"prompt": "a", "image": "python:3.12"}])
    assert not recwarn.list
    for cells in ({"image": "cat.JPG"}, {"Images": [picture(0)]}, {"photo": picture(0)}):
        for reward in (vowels, lambda completion, **_: 1):
            with pytest.raises(GroupwiseError, match="would not be shown. Reading one takes a vision-language model"):
                tiny_trainer(data=[{"prompt": "a", **cells}], rewards=reward)
    with pytest.raises(GroupwiseError, match="stored conversations must be text"):
        stored([{"prompt": "a", "completion": "b", "image": picture(0)}])
    with pytest.raises(GroupwiseError, match="takes a vision-language model"):
        tiny_trainer(data=[{"prompt": chat({"type": "image", "image": picture(0)}, TEXT)}])
