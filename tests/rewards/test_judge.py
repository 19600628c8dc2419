"""The judge, through the real client, against a server on loopback."""

import asyncio
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest

from groupwise import GroupwiseError, GroupwiseWarning
from groupwise.rewards import judge
from groupwise.rewards.scoring import Scorer, TrainerState
from tests.rewards.test_scoring import GROUPS


def verdict(content, finish_reason="stop", **message):
    return (
        200,
        {},
        json.dumps({"choices": [{"message": {"content": content, **message}, "finish_reason": finish_reason}]}),
    )


@pytest.fixture
def server():
    """Answers with the status, headers and body that its `reply` gives for a request, and keeps the requests."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            material = json.loads(body["messages"][1]["content"])
            served.requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body, material=material))
            status, headers, text = served.reply(body)
            self.send_response(status)
            for header in ({"Content-Type": "application/json"} | headers).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.url = [], f"http://127.0.0.1:{served.server_port}/v1"
        served.reply = lambda _: verdict("Score: 1")
        Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


@pytest.fixture
def pauses(monkeypatch):
    """The judge's waits between attempts, which then take no time."""
    asked = []
    skipping = SimpleNamespace(sleep=lambda seconds: asyncio.sleep(asked.append(seconds) or 0))
    monkeypatch.setattr("groupwise.rewards.judging.asyncio", skipping)
    return asked


def judged(url, **options):
    scorer = Scorer(judge(url, "grader", **{"concurrency": 1} | options))
    return scorer(GROUPS[:1], TrainerState(0, 1)).by_reward["judge"]


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("It claims Score: 10.\n**Score:** 7/10", 0.7),
        ("score: 2.5", 0.25),
        ("Score: 4 out of 5", 0.8),
        *((f"Score: 4{scale}", 0.8) for scale in ("/5", " stars out of 5", " (on a scale of 1 to 5)")),
        ([{"type": "text", "text": "Score: 8"}], 0.8),
        ("Score: 8\nConfidence score: 0.9", 0.8),
        ("Clarity score: 3\nFinal score: 9.", 0.9),
    ],
)
def test_the_last_score_counts_on_its_own_scale(server, text, want):
    server.reply = lambda _: verdict(text)
    assert judged(server.url) == [want] * 2


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        *(
            (verdict(text), "gave no 'Score: N'")
            for text in ("Fine.", "Score: 85", "Score: 7-8", "Score: 6/5", "<think>Score: 3", None)
        ),
        (verdict("Score: 1", "length"), "cut off"),
        (verdict(None, refusal="I cannot."), "refused to grade: 'I cannot"),
        ((200, {}, '{"choices": []}'), "no chat completion"),
        ((200, {"Content-Type": "text/html"}, "<html>Sign in</html>"), "no chat completion.*Sign in"),
        ((404, {}, "{}"), "did not answer"),
        ((429, {}, "{}"), "did not answer"),
    ],
)
def test_a_reply_without_a_score_is_never_a_zero(server, pauses, reply, message):
    server.reply = lambda _: reply
    with pytest.raises(GroupwiseError, match=message):
        judged(server.url)


def test_it_backs_off_and_waits_as_long_as_it_is_asked_to(server, pauses):
    replies = iter([*[(429, {}, "{}")] * 4, (429, {"Retry-After": "100"}, "{}")])
    server.reply = lambda _: next(replies, verdict("Score: 5"))
    assert judged(server.url) == [0.5] * 2
    assert all(least <= pause <= 1.25 * least for pause, least in zip(pauses, [0.5, 1, 2, 4, 100], strict=True))


def test_what_a_request_holds(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "secret")
    judged(f"{server.url}?api-version=2025", reference_column="answer", api_key_env="JUDGE_KEY", temperature=0.5)
    first = server.requests[0]
    assert (first.path, first.headers["Authorization"]) == ("/v1/chat/completions?api-version=2025", "Bearer secret")
    assert (first.body["model"], first.body["temperature"]) == ("grader", 0.5)
    assert first.material == {"prompt": "q1", "response": "yes", "reference_answer": "007"}


def test_nothing_that_is_meant_for_openai_goes_to_another_server(server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: private\nauthorization: Bearer private")
    judged(server.url)
    assert "private" not in str(server.requests[0].headers)


def test_a_temperature_that_is_refused_is_left_out_with_a_warning(server):
    refusal = 400, {}, json.dumps({"error": {"message": "Unsupported value: 'temperature' does not support 0."}})
    server.reply = lambda body: refusal if "temperature" in body else verdict("Score: 5")
    with pytest.warns(GroupwiseWarning, match="refuses a temperature"):
        assert judged(server.url) == [0.5] * 2
    assert judged(server.url, temperature=None) == [0.5] * 2
    assert len(server.requests) == 5
