"""Both policies against the model's own forward pass, one row at a time."""

from random import Random

import pytest
import torch

from groupwise.engine.startup_check import choose_policy
from groupwise.model.policy import PlainPolicy, Row, TreePolicy
from tests.tiny import ARCHITECTURES, EOS, ON_THE_TREE, alone, assert_same_gradients, take_gradients, tiny_model


def branching_rows():
    """A shared system prompt, short and long prompts, and completions that are equal, nested or one token long."""
    random = Random(0)

    def tokens(count):
        return tuple(random.choices(range(48), k=count))

    system, start = (*tokens(6), EOS), tokens(4)
    prompts = [system + tokens(2), system + tokens(150), tokens(1)]
    completions = [start + tokens(9), start + tokens(30), start, start, (EOS,), tokens(7)]
    return [Row(prompt, completion) for completion in completions for prompt in prompts]


def assert_matches_plain_twin(policy, rows, temperature=0.7, **options):
    model = policy.model
    logps, entropies = policy.logprobs(rows, temperature, **options)
    pull, push = torch.randn(2, *logps.shape, generator=torch.Generator().manual_seed(0))
    (logps * pull + entropies * push).sum().backward()
    got = take_gradients(model)

    for number, row in enumerate(rows):
        length = len(row.completion)
        want_logps, want_entropies = alone(model, row.prompt, row.completion, temperature)
        torch.testing.assert_close(logps[number, :length], want_logps, rtol=0, atol=1e-4)
        torch.testing.assert_close(entropies[number, :length], want_entropies, rtol=0, atol=1e-4)
        assert not logps[number, length:].any()
        (want_logps * pull[number, :length] + want_entropies * push[number, :length]).sum().backward()
    assert_same_gradients(got, take_gradients(model))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_log_probs_entropies_and_gradients(kind, checkpointing):
    policy = choose_policy(tiny_model(kind))
    assert isinstance(policy, TreePolicy if kind in ON_THE_TREE else PlainPolicy), policy.reason
    assert_matches_plain_twin(policy, branching_rows(), checkpointing=checkpointing)


def test_padded_rows_on_a_model_with_absolute_positions():
    assert_matches_plain_twin(PlainPolicy(tiny_model("gpt2")), branching_rows())


def smollm_rows(tokenizer):
    questions = ["What is the capital of France?", "Name a colour, and then count from one to five. " * 10]
    answers = ["The capital is Paris.<|im_end|>", "The capital of France is", "<|im_end|>"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    return [Row(tuple(prompt), tuple(tokenizer.encode(answer))) for prompt in prompts for answer in answers]


@pytest.mark.real_model
def test_smollm(smollm):
    model, tokenizer = smollm
    policy = choose_policy(model)
    assert isinstance(policy, TreePolicy)
    assert_matches_plain_twin(policy, smollm_rows(tokenizer), temperature=1.0)


def test_no_token_is_computed_twice():
    policy, computed = choose_policy(tiny_model()), []
    policy.model.model.layers[0].mlp.register_forward_hook(lambda _m, _i, output: computed.append(output.shape[:2]))
    policy.logprobs([Row((1, 2, 3), (4, 5, 6)), Row((1, 2, 3), (4, 7, 8)), Row((1, 2, 9), (4,))], 1.0)
    assert computed == [(1, 7)]  # 1 2 3 4 5, then 7, then 9


def test_the_model_is_left_as_it_was_given():
    model, token_ids = tiny_model(), torch.tensor([[5, 6, 7]])
    before = model(token_ids).logits
    choose_policy(model).logprobs(branching_rows(), 1.0, checkpointing=True)
    assert model.config._attn_implementation == "eager"
    assert not any("forward" in vars(module) for module in model.modules())
    assert torch.equal(model(token_ids).logits, before)
