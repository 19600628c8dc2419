"""Rewards from other models: a classifier, and a judge on loopback."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from groupwise import GroupwiseError
from groupwise.rewards import judge, reward_model
from groupwise.rewards.scoring import Scorer, TrainerState
from tests.chats import chat
from tests.rewards.test_scoring import GROUPS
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


@pytest.fixture
def server():
    """Answers the chat completions route with `verdicts[response]`, and keeps the requests."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            material = json.loads(request["messages"][1]["content"])
            served.requests.append((self.path, self.headers["Authorization"], request["model"], material))
            verdict = served.verdicts.get(material["response"])
            self.send_response(200 if verdict else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": verdict}}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.url = [], f"http://127.0.0.1:{served.server_port}/v1"
        Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def judged(server, **options):
    return Scorer(judge(server.url, "grader", **options))(GROUPS, TrainerState(0, 1)).by_reward["judge"]


def test_the_judges_last_score_counts(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "secret")
    server.verdicts = {"yes": "It claims Score: 10.\n**Score:** 7/10", "no": "score: 2.5"}
    assert judged(server, reference_column="answer", api_key_env="JUDGE_KEY") == [0.7, 0.25] * 2
    material = {"prompt": "q1", "response": "yes", "reference_answer": "007"}
    assert ("/v1/chat/completions", "Bearer secret", "grader", material) in server.requests


def test_a_key_that_was_not_named_is_not_sent(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "private")
    server.verdicts = {"yes": "Score: 1", "no": "Score: 1"}
    judged(server)
    assert {key for _, key, *_ in server.requests} == {"Bearer none"}


@pytest.mark.parametrize(
    ("verdict", "message"),
    [("Fine.", "gave no 'Score: N'"), ("Score: 85", "gave no"), ("Score: 4/5", "gave no"), (None, "did not answer")],
)
def test_a_verdict_without_a_score_is_never_a_zero(server, verdict, message):
    server.verdicts = {"yes": "Score: 1", "no": verdict}
    with pytest.raises(GroupwiseError, match=message):
        judged(server)
