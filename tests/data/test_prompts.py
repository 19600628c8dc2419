import pytest

from groupwise import GroupwiseError
from groupwise.data.prompts import PromptEncoder
from tests.tiny import tiny_tokenizer

CHAT = [{"role": "user", "content": "hi"}]


def rendered(content, tokenizer=None, **options):
    tokenizer = tokenizer or tiny_tokenizer()
    return tokenizer.decode(PromptEncoder(tokenizer, **options)("row 1", {"prompt": content}).token_ids)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("hi", {}, "<s>hi"),
        ("<s>hi", {}, "<s>hi"),
        (CHAT, {}, "<s>user:hi</s>assistant:"),
        ("hi", {"use_chat_template": True}, "<s>user:hi</s>assistant:"),
        ("hi", {"system_prompt": "be kind"}, "<s>system:be kind</s>user:hi</s>assistant:"),
        (CHAT, {"chat_template_kwargs": {"opening": "so"}}, "<s>user:hi</s>assistant:so"),
        ([*CHAT, {"role": "assistant", "content": "well"}], {}, "<s>user:hi</s>assistant:well"),
    ],
)
def test_a_prompt_has_exactly_one_bos(content, options, expected):
    assert rendered(content, **options) == expected


def test_no_bos_for_a_model_without_one_and_never_a_closing_eos():
    assert rendered("hi", tiny_tokenizer(adds="$A")) == "hi"
    assert rendered("hi", tiny_tokenizer(adds="<s> $A </s>")) == "<s>hi"


def test_the_prompt_column_is_found_in_any_letter_case():
    prompt = PromptEncoder(tiny_tokenizer(), "question")("row 1", {"Question ": "hi", "answer": "007"})
    assert (prompt.content, prompt.columns) == ("hi", {"answer": "007"})


def test_a_missing_column_lists_those_that_are_there():
    with pytest.raises(
        GroupwiseError, match="row 1 has no column 'prompt'. It has: question, answer. Set prompt_column"
    ):
        PromptEncoder(tiny_tokenizer())("row 1", {"question": "hi", "answer": "1"})


@pytest.mark.parametrize("content", [None, 7, " ", [], ["hi"], [{"role": "user"}], CHAT[0], "\ud800"])
def test_a_prompt_that_is_neither_text_nor_chat_is_refused(content):
    with pytest.raises(GroupwiseError, match="row 1: .*text"):
        rendered(content)


@pytest.mark.parametrize(
    ("content", "template", "options", "message"),
    [
        (CHAT, None, {}, "this tokenizer has none"),
        (CHAT, "{{ raise_exception('no users') }}", {}, "refuses these messages: no users"),
        ([{"role": "system", "content": "a"}, *CHAT], "x", {"system_prompt": "b"}, "system message of its own"),
        ("hi", "x", {"chat_template_kwargs": {"a": 1}}, "Set use_chat_template"),
    ],
)
def test_a_chat_that_cannot_be_rendered_as_asked_is_refused(content, template, options, message):
    with pytest.raises(GroupwiseError, match=message):
        rendered(content, tiny_tokenizer(chat_template=template), **options)
