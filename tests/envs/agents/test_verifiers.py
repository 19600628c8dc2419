"""`Verifiers` on the real package. Importing that takes seconds, so the tests share processes where they can."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import psutil
import pytest

from groupwise import GroupwiseError, GroupwiseWarning, Trainer, Verifiers
from groupwise.cli.evaluation_recipe import read_evaluation
from groupwise.cli.recipe import read_recipe
from groupwise.envs.agents.verifiers_process import NO_DEFAULT_ENDPOINT, RUNNER
from groupwise.provenance.recipe import RecipeWriter
from tests.envs.agents.policies import CALL, agent_trainer, answer_by
from tests.envs.agents.test_runs import GAP, _are_gone, assert_same_weights
from tests.envs.agents.verifiers_environments import write_environment
from tests.processes import command, finished_command, started, wait_until
from tests.runs import read_lines, stopped, write_project

pytestmark = pytest.mark.filterwarnings("ignore:The agent")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return write_environment(tmp_path_factory.mktemp("verifiers"))


@pytest.fixture(scope="module")
def games(home):
    with (env := Verifiers("games", python=home)).in_use():
        yield env


def rollouts_of(env, *deeds, pids="", **config):
    rows = [env.data[0] | ({"does": deed, "pids": str(pids)} if deed else {}) for deed in deeds]
    groups = agent_trainer(env, (), None, config=config).sample(rows, group_size=1)
    return [group.rollouts[0] for group in groups]


def runners():
    return [each for each in psutil.Process().children() if str(RUNNER) in each.cmdline()]


# Without the package


def test_an_interpreter_without_verifiers_is_refused_before_the_model_loads(tmp_path):
    with pytest.raises(GroupwiseError, match="does not have verifiers. Run: python -m venv"):
        Trainer("no-such-model", agent=Verifiers("sums"))
    (old := tmp_path / "python").write_text("#!/bin/sh\necho verifiers 0.1.9\n")
    old.chmod(0o755)
    with pytest.raises(GroupwiseError, match="has verifiers 0.1.9, and 0.4 is needed"):
        Trainer("no-such-model", [{"prompt": "a"}], agent=Verifiers("sums", python=old))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"id": 3}, "id must be"),
        ({"python": "nowhere"}, "is no interpreter"),
        ({"python": 3}, "python must be"),
        ({"max_tasks": 0}, "max_tasks"),
        ({"parser": object()}, "gets its arguments as JSON"),
    ],
)
def test_malformed_arguments_are_refused(arguments, message):
    with pytest.raises(GroupwiseError, match=message):
        Verifiers(**{"id": "sums"} | arguments)


def test_a_recipe_needs_only_a_model_and_the_environment(tmp_path):
    def agent_of(text):
        (recipe := tmp_path / "recipe.yaml").write_text(f"model: tiny\nagent: {text}\n")
        return read_recipe(recipe)["agent"]

    (python := tmp_path / "own/bin/python").parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    assert (agent_of("{verifiers: 2048}").id, agent_of("{verifiers: my-env}").python) == ("2048", None)
    env = agent_of("{verifiers: {id: my-env, python: own, max-tasks: 7, agent: {max_turns: 2}}}")
    assert (env.python, env.max_tasks, env.args) == (str(python), 7, {"agent": {"max_turns": 2}})
    for malformed in ("verifiers", "{verifiers: {size: 3}}", "{verifiers: my-env, python: own}"):
        with pytest.raises(GroupwiseError, match="is written {verifiers: my-env}"):
            agent_of(malformed)


def test_a_run_folders_recipe_has_none_of_its_keys():
    client = {"base_url": "http://127.0.0.1:1/v1?sig=first", "headers": {"X-Team": "second"}, "api_key_var": "MINE"}
    env = Verifiers("sums", api_key="third", size=2, task={"judges": [client]})
    written = json.dumps(RecipeWriter({})._agent(env))
    assert not any(each in written for each in ("first", "second", "third"))
    assert written.count("FILL IN") == 3 and '"MINE"' in written and '"size": 2' in written


# Episodes


def test_its_tasks_are_the_data_and_its_rewards_and_metrics_are_scored(games, monkeypatch):
    def by_metrics(completion, env_metrics, answer):
        assert env_metrics == {"turns": 1, "correct": completion == answer, "variety": 1}
        return 10 * env_metrics["correct"]

    first = {"idx": 0, "prompt": "Add 2 and 0.", "system_prompt": "Be brief.", "answer": "2", "does": "", "pids": ""}
    assert games.data[0] == first and len(games.data) == 3
    contexts = set()
    answer_by(monkeypatch, lambda context, number: contexts.add(context) or "23"[number % 2])
    trainer = agent_trainer(games, by_metrics, None, config={"shuffle_dataset": False})
    scores = trainer.score(groups := trainer.sample())
    assert [each.text for each in groups[0].rollouts] == ["2", "3"]
    assert list(scores.by_reward["agent"]) == pytest.approx([2.01, 0.01])
    assert list(scores.by_reward["by_metrics"]) == [10, 0]
    # No tool is listed, as it would be under verifiers' default harness.
    said = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nAdd 2 and 0.<|im_end|>\n<|im_start|>assistant\n"
    assert contexts == {said}


def test_a_multi_turn_episode_is_one_branch_and_trains_on_what_was_sampled(games):
    rows = [row | {"does": "talks"} for row in games.data]
    trainer = agent_trainer(games, (), rows, config={"max_turn_tokens": 5, "group_size": 4}, evaluate=games.data[:2])
    (step,) = trainer.train()
    assert (step["episodes/mean_turns"], step["episodes/failed"], step["episodes/branching_calls"]) == (3, 0, 0)
    assert step[GAP] < 1e-3 and step["grad_norm"] > 0 and step["eval/reward"] > 0


@pytest.mark.parametrize(("limit", "reason"), [({"max_turns": 2}, "turns"), ({"max_new_tokens": 30}, "length")])
def test_an_episode_that_reaches_a_limit_of_the_runs_is_still_scored(games, monkeypatch, limit, reason):
    answer_by(monkeypatch, lambda *_: "2")
    with pytest.warns(GroupwiseWarning, match="a call of the agent's was refused"):
        (rollout,) = rollouts_of(games, "talks on", **limit)
    assert (rollout.error, rollout.finish_reason) == (None, reason) and rollout.result.reward == pytest.approx(2.01)


def test_a_row_without_a_field_of_the_task_is_refused(games):
    with pytest.raises(GroupwiseError, match="A task of games needs 'answer'"):
        agent_trainer(games, (), [{"prompt": "Add 1 and 1."}])


def test_an_episode_fails_alone_and_its_processes_end_with_it(games, tmp_path):
    before, deeds = runners(), ("talks", "raises", "hangs", "is silent", "is untrained")
    rollouts = rollouts_of(games, *deeds, pids=tmp_path / "pids", episode_timeout=5, max_turn_tokens=2)
    assert rollouts[0].error is None
    expected = ("KeyError: 'it went wrong'", "ran past episode_timeout", "made no call", "is not the policy's")
    for rollout, error in zip(rollouts[1:], expected, strict=True):
        assert error in rollout.error
    assert len((tmp_path / "pids").read_text().split()) == 5 and _are_gone(tmp_path / "pids")
    assert runners() == before


def test_an_environments_code_cannot_make_what_is_in_a_cloud(games):
    sandbox, tunnel, judge = rollouts_of(games, "makes a sandbox", "makes a tunnel", "makes a judge", max_turn_tokens=2)
    assert "PrimeRuntime, which is in a cloud" in sandbox.error and "PrimeTunnel, which is in a cloud" in tunnel.error
    assert "an address that you have not named" in judge.error


@pytest.mark.parametrize(
    ("deed", "error"), [("dies", "ended with status 3: its last words"), ("blocks", "ran past episode_timeout")]
)
def test_a_process_that_dies_or_is_stuck_is_started_again(games, monkeypatch, tmp_path, deed, error):
    monkeypatch.setattr("groupwise.envs.agents.verifiers_process._SECONDS_TO_STOP", 0.5)
    rollouts = rollouts_of(games, deed, "hangs", pids=tmp_path / "pids", episode_timeout=4, max_turn_tokens=2)
    assert all(error in each.error for each in rollouts) and _are_gone(tmp_path / "pids")
    with games.in_use():
        assert len(runners()) == 1
    assert rollouts_of(games, "", max_turn_tokens=2)[0].error is None


def test_a_tool_is_called_within_one_branch_and_its_server_ends_with_the_run(home, monkeypatch):
    answer_by(monkeypatch, lambda context, _: "5" if "The sum is 5." in context else CALL.replace("add", "calc_add"))
    before = runners()
    with (env := Verifiers("adding", python=home)).in_use():
        (rollout,) = rollouts_of(env, "")
        (runner,) = set(runners()) - set(before)
        (server,) = runner.children()
    assert (rollout.text, len(rollout.turns), len(rollout.branches), rollout.result.reward) == ("5", 2, 1, None)
    assert not runner.is_running() and not server.is_running()


def test_a_simulated_user_has_its_own_model_and_is_not_trained(home, monkeypatch):
    lines = iter(["What is two?", "Are you sure?", "###DONE###"])

    class User(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            choice = {"index": 0, "delta": {"role": "assistant", "content": next(lines)}, "finish_reason": "stop"}
            chunk = {"id": "a", "object": "chat.completion.chunk", "created": 0, "model": "m", "choices": [choice]}
            self.send_response(200), self.send_header("Content-Type", "text/event-stream"), self.end_headers()
            self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())

    answer_by(monkeypatch, lambda *_: "2")
    with ThreadingHTTPServer(("127.0.0.1", 0), User) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        user = {"model": "m", "client": {"base_url": f"http://127.0.0.1:{server.server_port}/v1"}}
        with (env := Verifiers("user-sim+sums", python=home, user=user)).in_use():
            (rollout,) = rollouts_of(env, "")
        server.shutdown()
    assert [each.text for each in rollout.turns] == ["2", "2"] and len(rollout.branches) == 1
    assert rollout.result.reward == pytest.approx(2.01) and rollout.result.columns["env_metrics"]["user_turns"] == 3


@pytest.mark.slow
def test_several_runs_of_the_policys_role_count_by_their_mean(home, monkeypatch):
    answer_by(monkeypatch, lambda *_: "2")
    role = {"timeout": {"scoring": 1}}
    with (env := Verifiers("best-of-n+sums", python=home, n=2, agent=role)).in_use():
        twice, late = rollouts_of(env, "", "scores slowly")
    assert len(twice.branches) == 2 and twice.result.reward == pytest.approx(2.01)
    assert "scoring ran past" in late.error


@pytest.mark.slow
def test_the_bash_harness_runs_without_uv_once_its_runtime_is_named(home, monkeypatch):
    call = '<tool_call>\n{"name": "bash", "arguments": {"command": "echo got $((1 + 1))"}}\n</tool_call>'
    answer_by(monkeypatch, lambda context, _: "2" if "got 2" in context else call)
    role = {"harness": {"id": "bash"}, "runtime": {"type": "subprocess"}}
    with (env := Verifiers("sums", python=home, agent=role)).in_use():
        (rollout,) = rollouts_of(env, "")
    assert (rollout.text, len(rollout.branches)) == ("2", 1) and not (home / ".local").exists()


# Loading

LOADS = """
import asyncio, json, runpy, sys
runner = runpy.run_path(sys.argv[1])

async def outcome(id, args):
    try:
        env, clients = runner["loaded"](id, args), runner["clients"]
        context = clients.ModelContext("m", clients.EvalClientConfig(base_url="http://127.0.0.1:1"))
        policy = await runner["policy_of"](env, context)
        found = runner["description"](env, policy, 5, 4)
    except runner["Refusal"] as refusal:
        return str(refusal)
    place = f"{policy.harness.config.id} in {policy.runtime_config.type}"
    return f"{len(found['rows'])} rows, cut: {found['is_cut']}, {place}"

print(json.dumps([asyncio.run(outcome(*case)) for case in json.load(sys.stdin)]))
"""
NAMED = {"model": "m", "client": {"base_url": "http://judge.invalid/v1"}}
CASES = [
    ("sums", {}, "3 rows, cut: False, null in subprocess"),
    ("owner/sums@1.0", {"size": 5}, "5 rows, cut: False"),
    ("sums", {"taskset": {"size": 10**12}}, "5 rows, cut: True"),
    ("endless", {"size": 0}, "4 rows, cut: False"),
    ("sums", {"agent": {"runtime": {"type": "docker"}}}, "bash in docker"),
    ("sums", {"agent": {"runtime": {"type": "docker"}, "harness": {"id": None}}}, "null in docker"),
    ("sums", {"task": {"judges": [{"id": "reference", **NAMED["client"]}]}}, "3 rows"),
    ("two-players", {"white": NAMED}, "3 rows"),
    ("nothing", {}, "has no module 'nothing'. Install it there"),
    ("needy", {}, "has no module 'not_installed'"),
    ("old-function", {}, "written for an earlier verifiers"),
    ("old-class", {}, "written for an earlier verifiers"),
    ("sums", {"sise": 2}, "no argument 'sise'. It has: agent, api_key,"),
    ("sums", {"size": "many"}, "taskset.size: Input should be a valid integer"),
    ("sums", {"size": -1}, "its task set is empty"),
    ("undeclared", {}, "cannot be built again from its data"),
    ("boxed", {}, "For a container, give the role"),
    ("sums", {"agent": {"harness": {"id": "bash"}}}, "runs code that the model writes. Set agent.runtime"),
    *[("sums", {"agent": {"runtime": {"type": kind}}}, f"agent.runtime is {kind}") for kind in ("prime", "modal")],
    *[("sums", {"task": {"judges": [{"id": id}]}}, "judges.0 would call a model") for id in ("reference", "decision")],
    ("user-sim+sums", {}, "the role 'user' is not the policy's"),
    ("user-sim+sums", {"user": {"client": {"api_key_var": "MINE"}}}, "user.client would call a model"),
    ("sums", {"agent": {"model": "another"}}, "the role 'agent' is not the policy's"),
    ("sums", {"agent": NAMED}, "none is left for the policy"),
    ("two-players", {}, "cannot play both black and white"),
]


def test_what_loads_and_what_is_refused(home):
    options = {"input": json.dumps([case[:2] for case in CASES]), "env": os.environ | NO_DEFAULT_ENDPOINT}
    done = subprocess.run([home / "bin/python", "-c", LOADS, RUNNER], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    outcomes = zip(CASES, json.loads(done.stdout), strict=True)
    assert [(case, outcome) for case, outcome in outcomes if case[2] not in outcome] == []


def test_a_bad_id_is_refused_before_the_model_loads(home):
    before = runners()
    with pytest.raises(GroupwiseError, match="Cannot use the verifiers environment 'sms': .* has no module 'sms'"):
        Trainer("no-such-model", agent=Verifiers("sms", python=home))
    assert runners() == before


# Commands


def write_recipe(folder, arguments, more=""):
    folder.mkdir(exist_ok=True)
    write_environment(write_project(folder) / "own")
    config = "{steps: 2, prompts_per_batch: 2, group_size: 2, max_new_tokens: 6, learning_rate: 1e-2, device: cpu}"
    agent = f"{{verifiers: {{python: own, {arguments}}}}}"
    (folder / "recipe.yaml").write_text(f"model: tiny\nagent: {agent}\nobjective: grpo\nconfig: {config}\n{more}")


def test_a_recipe_trains_and_its_run_folder_names_the_environment(tmp_path):
    write_recipe(project := tmp_path / "project", "id: sums, size: 2")
    done = finished_command(tmp_path, "train", "project/recipe.yaml", "--output_dir", "run")
    assert done.returncode == 0, done.stderr
    assert "Add 2 and " in json.dumps(read_lines(tmp_path / "run/rollouts.jsonl")[0]["prompt"])
    again = read_recipe(tmp_path / "run/recipe.yaml")
    assert "data" not in again
    assert (again["agent"].python, again["agent"].args) == (str(project / "own/bin/python"), {"size": 2})
    with pytest.warns(GroupwiseWarning, match="evaluates on the tasks that sums trains on"):
        assert len(read_evaluation(tmp_path / "run/recipe.yaml", [])["evaluate"]["data"]) == 2


@pytest.mark.slow
def test_a_recipe_is_checked_evaluated_and_run_again(tmp_path):
    def run(*arguments):
        done = finished_command(tmp_path, *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    write_recipe(tmp_path / "project", "id: sums")
    assert "Agent: sums" in run("train", "project/recipe.yaml", "--check")
    run("train", "project/recipe.yaml", "--output_dir", "run")
    run("train", "run/recipe.yaml", "--output_dir", "again")
    assert read_lines(tmp_path / "run/rollouts.jsonl") == read_lines(tmp_path / "again/rollouts.jsonl")
    assert "(3 prompts x" in run("eval", "project/recipe.yaml")


@pytest.mark.slow
def test_a_run_resumes_unless_the_environments_code_has_changed(tmp_path):
    def trainer_of(folder, env=None, **options):
        config = {"steps": 2, "max_new_tokens": 4, "output_dir": tmp_path / folder, "save_steps": 1}
        return agent_trainer(env or Verifiers("sums", python=home), (), None, config=config, **options)

    home = write_environment(tmp_path / "own")
    with (env := Verifiers("sums", python=home)).in_use():
        (whole := trainer_of("whole", env)).train()
        stopped(partial(trainer_of, "cut", env), 1)
    resumed = trainer_of("cut")
    assert len(resumed.history) == 1
    resumed.train()
    assert_same_weights(whole, resumed)
    (module := home / "sums.py").write_text(module.read_text().replace("weight=2", "weight=3.0"))
    with pytest.raises(GroupwiseError, match="already holds a run .*agent"):
        trainer_of("cut")


def test_its_processes_end_when_the_trainer_is_killed(tmp_path):
    write_recipe(tmp_path, "id: games", "data: rows.jsonl")
    (pids := tmp_path / "pids").touch()
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "a", "answer": "", "does": "blocks", "pids": str(pids)}))
    process = started(command, tmp_path, "train", "recipe.yaml")
    try:
        wait_until(pids.read_text, 90)
        with pids.open("a") as file:
            print(*(each.pid for each in psutil.Process(process.pid).children(recursive=True)), file=file)
    finally:
        os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: _are_gone(pids), 20)
