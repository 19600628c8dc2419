"""TorchRL 0.14.1's masks for the same tokens. docs/data.md gives the reason for each difference."""

import pytest
import torch
from tensordict import TensorDict, set_list_to_stack
from torchrl.data.llm import History
from torchrl.modules.llm import ChatHistory, TransformersWrapper

from groupwise import masked_tokens
from tests.chats import chat, chat_tokenizer
from tests.tiny import tiny_model

TOKENS = torch.tensor([[2, 2, 5, 6, 7, 8, 9], [5, 6, 4, 8, 9, 7, 3]])
ATTENDED = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1] * 7]).bool()


@pytest.fixture(autouse=True)
def lists_stack():
    with set_list_to_stack(True):
        yield


def wrapper(input_mode):
    tokenizer = chat_tokenizer("plain")
    model = tiny_model(vocab_size=len(tokenizer))
    return TransformersWrapper(model, tokenizer=tokenizer, input_mode=input_mode, generate=False, pad_output=True)


def as_tokens():
    inputs = {
        ("tokens", "full"): TOKENS,
        ("tokens", "prompt"): TOKENS[:, :4],
        ("masks", "all_attention_mask"): ATTENDED,
    }
    return TensorDict(inputs, batch_size=[2])


def test_sft_on_tokens_is_equal():
    ours = masked_tokens(TOKENS, "sft", attention_mask=ATTENDED, prompt_length=[2, 4])
    assert torch.equal(ours.mask, wrapper("tokens")._get_sft_dist(as_tokens()).mask)


def test_generic_differs_by_the_first_token_alone():
    theirs = wrapper("tokens")._get_generic_dist(as_tokens()).mask.bool()
    ours = masked_tokens(TOKENS, "generic", attention_mask=ATTENDED).mask
    assert (theirs != ours).nonzero().tolist() == [[0, 2], [1, 0]]


def test_rlhf_differs_by_the_end_of_turn_tokens_alone():
    messages, tokenizer = chat("Hi", "Hello", "Bye", "See you"), chat_tokenizer("plain")
    inputs = TensorDict(history=ChatHistory(full=History.from_chats([messages]), batch_size=[1]), batch_size=[1])
    theirs = wrapper("history")._get_rlhf_dist(inputs).mask.bool()
    ours = masked_tokens([messages], "rlhf", tokenizer=tokenizer)
    assert torch.equal(ours.input_ids, inputs["tokens", "full"])
    assert torch.equal(theirs, ours.mask & (ours.input_ids != tokenizer.eos_token_id))
    assert (ours.mask & ~theirs).sum() == 2
