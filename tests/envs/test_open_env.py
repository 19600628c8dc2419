"""Episodes on OpenEnv's own server."""

import json
import socket
from base64 import b64decode
from datetime import date, datetime, timedelta
from decimal import Decimal
from io import BytesIO
from pathlib import Path
from threading import Thread

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image
from typer.testing import CliRunner

from groupwise import GroupwiseError, GroupwiseWarning, OpenEnv, redaction
from groupwise.cli.main import app
from groupwise.envs.environment import Environment
from groupwise.event_loop import Worker
from groupwise.provenance.code import fingerprint
from groupwise.types import Prompt
from tests.envs.test_environments import trainer_of
from tests.servers import saved
from tests.tiny import Echo

HEADERS, COLUMNS = [], []  # that the server has received


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(redaction, "_known", set())


@pytest.fixture(scope="module")
def server_url():
    """OpenEnv's own server, on loopback."""
    import uvicorn
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

    class Said(Action):
        message: str

    class Heard(Observation):
        text: str

    class Served(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def reset(self, seed=None, **columns):
            COLUMNS.append(columns)
            self._echo = Echo()
            return Heard(text=self._echo.reset(seed))

        def step(self, action, **_):
            text, reward, done = self._echo.step(action.message)
            return Heard(text=text, reward=reward, done=done)

    served = create_fastapi_app(Served, Said, Heard, max_concurrent_envs=8)

    async def recording(scope, receive, send):
        if scope["type"] == "websocket":
            HEADERS.append({name.decode(): value.decode() for name, value in scope["headers"]})
        await served(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(recording, log_level=50))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        (thread := Thread(target=server.run, args=([listening],), daemon=True)).start()
        yield f"http://127.0.0.1:{listening.getsockname()[1]}"
        server.should_exit = True
        thread.join()


def test_an_openenv_server_trains_as_the_same_environment_does_in_process(server_url):
    local, served = trainer_of(), trainer_of(OpenEnv(server_url, action="message", observation="text"))
    want, got = local.train(), served.train()
    assert [step["reward"] for step in got] == [step["reward"] for step in want]
    assert [step["grad_norm"] for step in got] == pytest.approx([step["grad_norm"] for step in want], rel=1e-3)


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"observation": "words"}, {}, "no field 'words'. They have: .*text"),
        ({}, {"group_size": 8}, "max_concurrent_envs"),
    ],
)
def test_a_server_that_does_not_fit_is_named(server_url, fields, options, message):
    with pytest.raises(GroupwiseError, match=message):
        trainer_of(OpenEnv(server_url, **{"action": "message"} | fields), **options).train()


def test_an_action_that_the_server_refuses_fails_its_episode(server_url):
    with (
        pytest.warns(GroupwiseWarning, match="refuses an action of words; check `action`"),
        pytest.raises(GroupwiseError, match="every episode of the first batch"),
    ):
        trainer_of(OpenEnv(server_url, action="words"), steps=1, on_reward_error="unscored").train()


@pytest.mark.filterwarnings("ignore:.*were cut off")
def test_headers_reach_the_server_and_no_file_or_output(server_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPACE_LOGIN", "Bearer huntqz1\n")
    keys = {"url": server_url, "action": "message", "headers_env": {"Authorization": "SPACE_LOGIN"}}
    given = keys | {"headers": {"X-Team": "huntqz2"}}  # too short to be recognised by its value
    config = {"steps": 1, "prompts_per_batch": 1, "group_size": 2, "max_new_tokens": 4, "max_turns": 1}
    recipe = {"model": str(saved(tmp_path / "model")), "environment": {"openenv": given}}
    Path("given.yaml").write_text(json.dumps(recipe | {"config": config | {"output_dir": "run"}}))
    result = CliRunner().invoke(app, ["train", "given.yaml"], catch_exceptions=False)

    assert result.exit_code == 0
    assert (HEADERS[-1]["authorization"], HEADERS[-1]["x-team"]) == ("Bearer huntqz1", "huntqz2")
    assert "huntqz" not in result.output + repr(OpenEnv(**given))
    assert [file for file in Path("run").rglob("*") if file.is_file() and b"huntqz" in file.read_bytes()] == []
    written = yaml.safe_load(Path("run/recipe.yaml").read_text())["environment"]["openenv"]
    assert "the header X-Team" in written.pop("headers")["X-Team"] and written == keys


def test_a_new_key_is_the_same_environment_and_is_hidden_where_a_server_quotes_it():
    plain = OpenEnv("localhost:1", action="a")
    keyed = OpenEnv("localhost:1", action="a", headers={"X-Pass": "Token open-sesame"})
    assert fingerprint(plain) == fingerprint(keyed)
    assert str(GroupwiseError("open-sesame has expired")) == "*** has expired"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"headers": "Authorization: huntqz"}, "headers must map the names"),
        ({"headers": {"X-Key: huntqz": ""}}, "headers must map the names"),
        ({"headers": {"X-Key": "huntqz\nmore"}}, "X-Key must be one line"),
        ({"headers_env": {"X-Key": "huntqz"}}, "environment variable that is set"),
        ({"headers": {"x-key": "huntqz"}, "headers_env": {"X-Key": "PATH"}}, "Keep one"),
        ({"url": "me:huntqz@localhost:1", "headers": {"authorization": "huntqz"}}, "Keep one"),
    ],
)
def test_bad_headers_are_refused_and_not_quoted(options, message):
    with pytest.raises(GroupwiseError, match=message) as raised:
        OpenEnv(**{"url": "localhost:1", "action": "a"} | options)
    assert "huntqz" not in str(raised.value)


def test_columns_that_are_not_json_are_converted_or_left_out(server_url):
    cases = {
        "day": (date(2024, 2, 29), "2024-02-29"),
        "moments": ([datetime(2024, 2, 29, 8), pd.NaT], ["2024-02-29T08:00:00", None]),
        "exact": (np.array(["2024-02-29"], "datetime64[ns]"), ["2024-02-29T00:00:00"]),
        "waits": ((timedelta(minutes=1), np.timedelta64(2, "s")), [60, 2]),
        "numbers": ({np.int64(1): np.float32(0.5), "all": torch.arange(2)}, {"1": 0.5, "all": [0, 1]}),
        "grid": (np.eye(2, dtype=bool), [[True, False], [False, True]]),
        "price": (Decimal("0.10"), "0.10"),
        "tags": ({"b", "a"}, ["a", "b"]),
        "file": ({"bytes": b"\xff\x00", "path": Path("a/b")}, {"bytes": "/wA=", "path": "a/b"}),
    }
    columns = {name: given for name, (given, _) in cases.items()} | {"board": Image.new("CMYK", (3, 2)), "db": object()}
    worker = Worker()

    def play():
        environment = Environment(OpenEnv(server_url, action="message"), worker)
        environment.reset(Prompt("row", "", (), columns), 0)
        environment.close()

    with pytest.warns(GroupwiseWarning, match="The column 'db' is not sent"):
        worker.submit(play).result()
    worker.retire()
    kind, _, picture = COLUMNS[-1].pop("board").partition(",")
    assert (kind, Image.open(BytesIO(b64decode(picture))).size) == ("data:image/png;base64", (3, 2))
    assert COLUMNS[-1] == {name: sent for name, (_, sent) in cases.items()}
