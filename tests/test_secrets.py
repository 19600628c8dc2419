"""A marker goes into every place that takes a secret. It must reach its server, and no file, output or error."""

import base64
import json
import re
import shutil
import sys
import traceback
import warnings
import zlib
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
from huggingface_hub import HfApi
from typer.testing import CliRunner

from groupwise import GroupwiseError, GroupwiseWarning, OpenEnv, TrainConfig, redaction
from groupwise.cli.main import app
from groupwise.redaction import redacted
from groupwise.rewards import judge
from tests.chats import chat_trainer, follow_scripts
from tests.checkpoint.test_formats import STORED
from tests.compat.trl.sides import ours, trainer_of
from tests.envs.test_open_env import server_url as openenv_url  # noqa: F401
from tests.envs.test_tools import ROWS, call, length
from tests.processes import free_port
from tests.rewards.test_judge import server as judge_server  # noqa: F401
from tests.servers import saved
from tests.tiny import rows, tiny_trainer
from tests.vllm_stand_in import StandIn

MARKER = (
    "huntqz"  # too short to be recognised by its value, so it is hidden only where it is stripped or found by its place
)
LOGIN = "Basic " + base64.b64encode(f"me:{MARKER}".encode()).decode()


@pytest.fixture(autouse=True)
def nothing_known(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(redaction, "_known", set())


def with_password(url):
    return url.replace("//", f"//me:{MARKER}@")


def report_of(folder):
    """With its groups unpacked."""
    assert CliRunner().invoke(app, ["report", str(folder)], catch_exceptions=False).exit_code == 0
    page = Path(folder, "report.html").read_text()
    chunks = re.findall(r">\s*(eF[A-Za-z0-9+/=]{40,})\s*<", page)
    assert chunks
    return page + "".join(zlib.decompress(base64.b64decode(chunk)).decode() for chunk in chunks)


def train_by_command(vllm, judge_url, environment_url):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows(2))))
    rewards = [
        {"judge": {"url": with_password(judge_url) + f"?api-key={MARKER}", "model": "grader"}},
        {"judge": {"url": judge_url, "model": "grader", "api_key_env": "GRADER"}},
    ]
    config = {"steps": 1, "prompts_per_batch": 1, "group_size": 2, "max_new_tokens": 4, "max_turns": 1}
    config |= {"on_reward_error": "unscored", "report_to": ["tensorboard", "wandb"], "output_dir": "run"}
    environment = {"openenv": {"url": with_password(environment_url), "action": "message"}}
    recipe = {
        "model": vllm.folder,
        "data": "rows.jsonl",
        "rewards": rewards,
        "environment": environment,
        "config": config,
    }
    Path("../recipe.yaml").write_text(json.dumps(recipe))
    sys.argv[1:] = [
        "train",
        "../recipe.yaml",
        "--vllm_server_base_url",
        with_password(vllm.url) + f"/v1?token={MARKER}",
    ]
    result = CliRunner().invoke(app, sys.argv[1:], catch_exceptions=False)
    assert result.exit_code == 0
    return result.output + report_of("run")


def train_with_a_tool(monkeypatch, dead):
    def search(text: str) -> str:
        return requests.get(f"{dead}/search", params={"q": text, "api_key": MARKER}).text

    with monkeypatch.context() as patch:
        follow_scripts(patch, [call("search", text="cats"), "None."])
        trainer = chat_trainer(ROWS, length, tools=[search], config={"max_new_tokens": 250, "output_dir": "tools"})
        trainer.train()
    context = trainer.tokenizer.decode(
        json.loads(Path("tools/rollouts.jsonl").read_text())["rollouts"][0]["completion_ids"]
    )
    assert "q=cats&api_key=***" in context
    return context


def train_through_the_drop_in(monkeypatch, vllm):
    def upload_folder(_api, *, folder_path, token, **_):
        assert token == MARKER + "-hub"
        shutil.copytree(folder_path, f"uploaded-{len(list(Path().glob('uploaded-*')))}")
        (done := Future()).set_result(None)
        return done

    monkeypatch.setattr(HfApi, "create_repo", lambda _api, name, **_: SimpleNamespace(repo_id=f"me/{name}"))
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    secrets = {"hub_token": MARKER + "-hub", "model_init_kwargs": {"token": MARKER}}
    secrets |= {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": with_password(vllm.url)}
    options = {"push_to_hub": True, "hub_strategy": "checkpoint", "save_strategy": "steps", "report_to": "tensorboard"}
    trainer = trainer_of(
        ours, vllm.folder, rollout_func=None, max_steps=1, max_completion_length=2, **secrets | options
    )
    trainer.train()
    trainer.push_to_hub()
    assert Path("uploaded-2/training_args.bin").exists()
    return repr(trainer.args) + str(trainer.args) + trainer.args.to_json_string()


def failures(dead):
    attempts = [
        lambda: tiny_trainer(vllm_server_base_url=dead + f"?key={MARKER}"),
        lambda: tiny_trainer(rewards=judge(dead, "grader")),
        lambda: tiny_trainer(environment=OpenEnv(dead, action="message")),
        lambda: tiny_trainer(data=dead + "/rows.jsonl"),
        *(lambda url=url: TrainConfig(vllm_server_base_url=url) for url in (dead[7:], dead.replace("@", "/x@"))),
    ]
    for attempt in attempts:
        with pytest.raises(GroupwiseError) as raised:
            attempt()
        yield "".join(traceback.format_exception(raised.value))
    yield repr(TrainConfig(vllm_server_base_url=dead)) + repr(OpenEnv(dead, action="message"))


def test_no_secret_reaches_a_file_or_an_output(tmp_path, monkeypatch, capfd, judge_server, openenv_url):  # noqa: F811
    vllm, dead = StandIn(saved(tmp_path / "served")), f"http://127.0.0.1:{free_port()}"
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setattr(sys, "argv", ["groupwise"])
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
    for name, value in (quiet | {"GRADER": MARKER + "-judge"}).items():
        monkeypatch.setenv(name, value)
    judge_server.reply = lambda _: (404, {}, "{}")  # so that it fails, and the run quotes its answer

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        said = [train_by_command(vllm, judge_server.url, openenv_url), train_with_a_tool(monkeypatch, dead)]
        said += [train_through_the_drop_in(monkeypatch, vllm), *failures(with_password(dead))]
    vllm.close()

    assert vllm.logins == {LOGIN} and any(f"token={MARKER}" in route for route, _ in vllm.requests)
    assert {(request.path, request.headers["Authorization"]) for request in judge_server.requests} == {
        (f"/v1/chat/completions?api-key={MARKER}", LOGIN),
        ("/v1/chat/completions", f"Bearer {MARKER}-judge"),
    }
    outputs = {f"output {n}": text.encode() for n, text in enumerate([*said, *capfd.readouterr(), *map(str, warned)])}
    outputs |= {str(file): file.read_bytes() for file in work.rglob("*") if file.is_file()}
    assert any(name.endswith(".wandb") for name in outputs)
    assert [name for name, data in outputs.items() if MARKER.encode() in data or LOGIN[6:].encode() in data] == []


def test_an_older_runs_secrets_are_not_shown():
    run = shutil.copytree(STORED / "1/run", Path("run"))
    about, group = (
        json.loads((run / "run.json").read_text()),
        json.loads((run / "rollouts.jsonl").read_text().split("\n")[0]),
    )
    about["recipe"]["config"]["vllm_server_base_url"] = with_password("http://127.0.0.1:8000")
    result = {"role": "tool", "content": json.dumps({"error": f"HTTPError: 401 for url: /find?api_key={MARKER}"})}
    group["rollouts"][0] |= {"turns": [{"start": 0, "stop": 1, "reward": None}], "messages": [result]}
    (run / "run.json").write_text(json.dumps(about))
    (run / "rollouts.jsonl").write_text(json.dumps(group) + "\n")
    assert MARKER not in (page := report_of(run)) and "127.0.0.1:8000" in page and "401 for url" in page


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at postgresql://me:p@ss/w@db:5432/x.", "at postgresql://***@db:5432/x."),
        ("https://token@host/a", "https://***@host/a"),
        ("url: /v1?q=cats&X-Amz-Signature=abc&n=2 (Caused", "url: /v1?q=cats&X-Amz-Signature=***&n=2 (Caused"),
        ("{'Authorization': 'Bearer abcdefgh1'}", "{'Authorization': 'Bearer ***'}"),
        ("('x-api-key', 'abcdefgh1')", "('x-api-key', '***')"),
        ("host=db password=abc user=me", "host=db password=*** user=me"),
        ("{'api_key': 'abc'}", "{'api_key': '***'}"),
        ("Incorrect key: sk-from-a-variable", "Incorrect key: ***"),
        *((text, text) for text in ("http://host:80/@me", "https://host/@me?page=2", "KeyError: 'token'", "a@b.c")),
    ],
)
def test_what_is_hidden(text, expected, monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "sk-from-a-variable")
    assert redacted(text) == expected


def test_warnings_and_errors_spell_out_terminal_escapes():
    def quotes(completion):
        raise ValueError("\x1b[2J")

    with pytest.warns(GroupwiseWarning) as warned:
        tiny_trainer(rewards=quotes, on_reward_error="unscored")
    with pytest.raises(GroupwiseError) as raised:
        tiny_trainer(rewards=quotes)
    assert all(r"\x1b[2J" in str(each) and "\x1b" not in str(each) for each in (warned[0].message, raised.value))
