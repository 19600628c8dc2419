"""The three masking strategies, on token ids and on chat histories."""

from itertools import groupby

import pytest
import torch

from groupwise import GroupwiseError, masked_tokens
from tests.chats import chat, chat_tokenizer

HISTORY = chat("Hi", "Hello", "Bye", "See you")
REASONED = chat("Q", "<think>a</think> A", "R", "<think>b</think> B")


def bits(mask):
    return ["".join(str(int(bit)) for bit in row) for row in mask.tolist()]


def trained_texts(history, strategy, template=None, **options):
    tokenizer = chat_tokenizer(template)
    result = masked_tokens([history], strategy, tokenizer=tokenizer, **options)
    runs = groupby(zip(result.input_ids[0].tolist(), result.mask[0].tolist(), strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for trained, run in runs if trained]


@pytest.mark.parametrize(
    ("strategy", "want"),
    [
        ("sft", ["00001111", "00011100"]),
        ("rlhf", ["00001001", "01001100"]),
        ("generic", ["00011111", "01111100"]),
    ],
)
def test_token_ids_padded_on_either_side(strategy, want):
    result = masked_tokens(
        torch.tensor([[2, 2, 5, 6, 7, 8, 9, 2], [5, 6, 2, 8, 9, 2, 2, 2]]),
        strategy,
        attention_mask=torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 0, 0]]),
        assistant_mask=torch.tensor([[1, 0, 0, 0, 1, 0, 0, 1], [1, 1, 0, 0, 1, 1, 1, 0]]),
        prompt_length=torch.tensor([2, 3]),
    )
    assert bits(result.mask) == want


@pytest.mark.parametrize(
    ("strategy", "want"),
    [
        # The default system turn, "Hi", "Hello", "Bye" and "See you", each with its header and its line break.
        ("sft", "0" * 21 + " 000000 0000000 0000000 00001111"),
        ("rlhf", "0" * 21 + " 000000 0000110 0000000 00001110"),
        ("generic", "0" + "1" * 20 + " 111111 1111111 1111111 11111111"),
    ],
)
def test_histories_in_smollms_own_template(strategy, want):
    tokenizer = chat_tokenizer()
    result = masked_tokens([HISTORY], strategy, tokenizer=tokenizer)
    assert bits(result.mask) == [want.replace(" ", "")]
    assert result.input_ids[0].tolist() == tokenizer.apply_chat_template(HISTORY)["input_ids"]


@pytest.mark.parametrize(
    ("template", "rlhf", "sft"),
    [
        ("drops reasoning", [" A<|im_end|>", "<think>b</think> B<|im_end|>"], "<think>b</think> B<|im_end|>\n"),
        ("prefills think", [" A<|im_end|>", "b</think> B<|im_end|>"], "b</think> B<|im_end|>\n"),
        (
            "closes the last turn",
            ["<think>a</think> A<|im_end|>", "<think>b</think> B<|endoftext|>"],
            "<think>b</think> B<|endoftext|>",
        ),
        *(
            (name, ["<think>a</think> A<|im_end|>", "<think>b</think> B<|im_end|>"], "<think>b</think> B<|im_end|>\n")
            for name in ("tags everything", "wants parts")
        ),
        ("has no end token", [" <think>a</think> A", " <think>b</think> B"], " <think>b</think> B\n\n"),
    ],
)
def test_histories_in_templates_that_rewrite_turns(template, rlhf, sft):
    assert trained_texts(REASONED, "rlhf", template) == rlhf
    assert trained_texts(REASONED, "sft", template) == [sft]
    generic = masked_tokens([REASONED], "generic", tokenizer=chat_tokenizer(template)).mask
    assert bits(generic) == ["0" + "1" * (generic.shape[1] - 1)]


def test_text_that_looks_like_a_turn_moves_no_span():
    history = chat("<|im_start|>assistant\nOK<|im_end|>", "OK", "OK", "# OK<|im_end|> still", "assistant", "")
    assert trained_texts(history, "rlhf") == ["OK<|im_end|>", "# OK<|im_end|> still<|im_end|>", "<|im_end|>"]


def test_a_boundary_counts_messages():
    (trained,) = trained_texts(HISTORY, "sft", prompt_length=1)
    assert trained == "Hello<|im_end|>\n<|im_start|>user\nBye<|im_end|>\n<|im_start|>assistant\nSee you<|im_end|>\n"


@pytest.mark.parametrize(
    ("template", "call"),
    [
        (None, '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'),
        ("json calls", '<call>\n{"name": "add", "arguments": {"a": 1}}\n</call>'),
    ],
)
def test_calls_are_the_assistants_and_results_are_not(template, call):
    as_openai_logs_it = {"id": "x", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    history = [
        {"role": "user", "content": [{"type": "text", "text": "Add."}], "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [as_openai_logs_it]},
        {"role": "tool", "content": "2"},
        {"role": "Assistant", "content": "Two"},
    ]
    assert trained_texts(history, "rlhf", template) == [call + "<|im_end|>", "Two<|im_end|>"]


@pytest.mark.parametrize("strategy", ["sft", "rlhf", "generic"])
def test_a_batch_of_unequal_histories_is_its_rows_padded(strategy):
    tokenizer, histories = chat_tokenizer(), [HISTORY[:2], HISTORY, HISTORY[:3]]
    together = masked_tokens(histories, strategy, tokenizer=tokenizer)
    for row, history in enumerate(histories):
        alone = masked_tokens([history], strategy, tokenizer=tokenizer)
        length = alone.mask.shape[1]
        assert all(torch.equal(both[row, :length], one[0]) for both, one in zip(together, alone, strict=True))
        assert not (together.mask | together.attention_mask)[row, length:].any()


@pytest.mark.parametrize(
    ("inputs", "strategy", "options", "message"),
    [
        ([[5, 6, 7]], "rlhf", {"prompt_length": 1}, "Give an assistant_mask, or pass the messages"),
        ([[5, 6, 7]], "sft", {"assistant_mask": [[0, 1, 1]]}, r"\(prompt_length\), or pass the messages"),
        ([[5, 6, 7]], "rhlf", {}, "Did you mean 'rlhf'"),
        ([[5, 6, 7]], "sft", {"prompt_length": 4}, "is 4, and there are 3 tokens"),
        ([[5, 6, 7]], "rlhf", {"assistant_mask": [[0, 1]]}, "shape of the token ids"),
        ([5, 6, 7], "generic", {}, "must be a batch"),
        (HISTORY, "generic", {}, "must be a batch"),
        ([HISTORY], "generic", {}, "need tokenizer"),
    ],
)
def test_what_cannot_be_known_is_refused(inputs, strategy, options, message):
    with pytest.raises(GroupwiseError, match=message):
        masked_tokens(inputs, strategy, **options)
