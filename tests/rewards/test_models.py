"""A classifier as the reward."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from groupwise import GroupwiseError
from groupwise.rewards import reward_model
from tests.chats import chat
from tests.tiny import EOS, tiny_model, tiny_tokenizer


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_reward_model_scores_the_last_real_token_in_any_batch(kind):
    tokenizer, config = tiny_tokenizer(), tiny_model(kind, num_labels=1).config
    model = AutoModelForSequenceClassification.from_config(config).eval()
    prompts, completions = [chat("a", "b", "c"), "why", "x"], ["yes", "because it is so", "y"]

    want = []
    for messages in (chat("a", "b", "c", "yes"), chat("why", "because it is so"), chat("x", "y")):
        token_ids = tokenizer.apply_chat_template(messages)["input_ids"]
        assert token_ids[-1] == EOS == config.pad_token_id
        want.append(model.score(model.base_model(torch.tensor([token_ids])).last_hidden_state[0, -1]).item())

    for batch_tokens in (1, 4096):
        reward = reward_model(model, tokenizer, batch_tokens=batch_tokens)
        assert reward(prompts, completions) == pytest.approx(want, abs=1e-5)
    assert model.config.pad_token_id == EOS


@pytest.mark.real_model
def test_a_real_sentiment_model():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    reward = reward_model(name, label="positive", device="cpu")
    good, bad = reward(["The film was"] * 2, [" a joy from start to end.", " dull."])
    assert (good > 0.9, bad < 0.1) == (True, True)
    assert reward(["The film was"], [" dull."]) == pytest.approx([bad], rel=1e-3)
    with pytest.raises(GroupwiseError, match="Set label to one of negative, positive"):
        reward_model(name)


def test_a_language_model_is_not_taken_for_a_reward_model(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    with pytest.raises(GroupwiseError, match="no weights for score.weight"):
        reward_model(tmp_path)
