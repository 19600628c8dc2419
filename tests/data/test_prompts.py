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


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{question} ({Level})", "is {level} a word? (3)"),
        (r'{"a": {"b": 1}} \boxed{} \frac{1}{2} {level}', r'{"a": {"b": 1}} \boxed{} \frac{1}{2} 3'),
        (r"\boxed{{level}} {level}", r"\boxed{level} 3"),
    ],
)
def test_a_template_fills_in_columns_once_and_leaves_other_braces(template, expected):
    row = {"question": "is {level} a word?", "level": 3}
    prompt = PromptEncoder(tiny_tokenizer(), prompt_template=template)("row 1", row)
    assert (prompt.content, prompt.columns) == (expected, row)


def test_a_template_can_wrap_the_prompt_column():
    prompt = PromptEncoder(tiny_tokenizer(), prompt_template="so: {prompt}")("row 1", {"Prompt": "hi", "answer": 1})
    assert (prompt.content, prompt.columns) == ("so: hi", {"answer": 1})


@pytest.mark.parametrize(
    ("row", "message"),
    [({"q": "a"}, "row 1 has no such column. It has: q. .* write {{text}}"), ({"text": None}, "text or a number")],
)
def test_a_row_that_does_not_fit_the_template_is_named(row, message):
    with pytest.raises(GroupwiseError, match=message):
        PromptEncoder(tiny_tokenizer(), prompt_template="{text}")("row 1", row)


def test_an_enormous_prompt_is_refused():
    with pytest.raises(GroupwiseError, match="5,000,001 characters, and the limit is 5,000,000"):
        rendered("x" * 5_000_001)
