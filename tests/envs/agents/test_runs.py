"""Whole runs with an agent: recipes, commands, ranks, vLLM, evaluation, checkpoints and the run folder."""

import json
import os
import signal
import sys

import psutil
import pytest
import torch

from groupwise import GroupwiseError, GroupwiseWarning, Objective, TrainConfig, Trainer
from tests.envs.agents.policies import agent_trainer, branching, chatting, user
from tests.envs.agents.test_endpoint import SWITCHES, Verdict
from tests.loops import own_loop
from tests.processes import command, finished_command, on_ranks, started, wait_until
from tests.runs import logged, read_lines, stopped, write_project
from tests.servers import saved, served_model, serving
from tests.tiny import rows, tiny_model, tiny_tokenizer, tiny_trainer, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*started a branch")
GAP = "sampling/sampling_logp_difference/max"


def in_turn(base_url, api_key, prompt):
    """Branches, and makes one call at a time, so that its rollouts always have the same layout."""
    ask, start = chatting(base_url, api_key), [user(prompt)]
    said = ask(*start, ask(*start, max_tokens=3), user("go on"), max_tokens=3)
    return ask(user(f"so far {said['content']}"), max_tokens=4)["content"]


def trainer_of(agent=in_turn, model=None, **options):
    return tiny_trainer(model, agent=agent, **{"max_new_tokens": 60} | options)


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first.model), weights(second.model), atol=1e-3, rtol=0)


def test_a_users_loop_equals_train_and_evaluation_plays_the_agent():
    built_in, own = trainer_of(evaluate=rows(3)), trainer_of()
    history = built_in.train()
    own_loop(own)
    assert_same_weights(built_in, own)
    result = own.evaluate(rows(3))
    assert result["reward"] == pytest.approx(history[-1]["eval/reward"]) and result["episodes/mean_turns"] == 3
    assert "pass@1" in result and "rewards/agent/mean" not in result


def test_a_run_resumes_between_two_updates_on_branching_episodes(tmp_path):
    options = {"steps": 4, "num_iterations": 2, "objective": Objective.preset("gspo", epsilon=0.2, epsilon_high=0.2)}
    (whole := trainer_of(output_dir=tmp_path / "whole", **options)).train()
    stopped(trainer_of, 1, output_dir=tmp_path / "cut", **options)
    (resumed := trainer_of(output_dir=tmp_path / "cut", **options)).train()
    assert_same_weights(whole, resumed)
    assert logged(tmp_path / "cut")[0][1] == pytest.approx(logged(tmp_path / "whole")[0][1], abs=1e-4)
    with pytest.raises(GroupwiseError, match="already holds a run"):
        trainer_of(branching, output_dir=tmp_path / "cut", **options)


def test_saved_episodes_train_again_with_their_branches(tmp_path):
    (online := trainer_of(steps=1, output_dir=tmp_path)).train()
    config = TrainConfig(steps=1, prompts_per_batch=2, learning_rate=1e-2, progress=False, device="cpu")
    arguments = {"conversations": tmp_path / "rollouts.jsonl", "tokenizer": tiny_tokenizer(), "objective": "grpo"}
    (offline := Trainer(tiny_model(), config=config, **arguments)).train()
    assert_same_weights(online, offline)
    saved = read_lines(tmp_path / "rollouts.jsonl")[0]["rollouts"][0]
    assert saved["branches"] == [{"start": 0, "message": 0}, {"start": saved["turns"][1]["stop"], "message": 3}]
    assert saved["turn_messages"] == [0, 2, 4] and saved["messages"][3]["content"].startswith("so far")


def _trained():
    objective = Objective.preset("gspo", top_entropy_quantile=0.5)
    trainer = trainer_of(data=rows(1), prompts_per_batch=3, objective=objective, steps=1)
    return trainer.train()[0], weights(trainer.model)


def test_two_ranks_give_the_update_of_one():
    step, alone = _trained()
    for own_step, own in on_ranks(2, _trained):
        assert own_step["episodes/branching_calls"] == 12 and own_step["grad_norm"] == pytest.approx(step["grad_norm"])
        torch.testing.assert_close(own, alone, atol=1e-3, rtol=0)


def test_batches_can_be_sampled_ahead():
    history = trainer_of(steps=3, max_staleness=1).train()
    assert all(step["episodes/failed"] == 0 and step["episodes/mean_turns"] == 3 for step in history)


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_vllm_answers_the_calls(tmp_path, max_staleness):
    with serving(saved(tmp_path)) as (url, _):
        history = trainer_of(branching, served_model(), vllm_server_base_url=url, max_staleness=max_staleness).train()
    assert history[0][GAP] < 1e-3
    assert all(step["episodes/mean_turns"] == 7 and step["grad_norm"] > 0 for step in history)


def test_vllm_keeps_to_a_forced_call_and_a_stop_string(tmp_path):
    def play(base_url, api_key):
        ask = chatting(base_url, api_key)
        (call,) = ask(user("Go."), tools=SWITCHES[1:], tool_choice="required")["tool_calls"]
        said = ask(user("Go."), stop=["e"], max_tokens=30)["content"]
        return str(Verdict.model_validate_json(call["function"]["arguments"])) + said * ("e" not in said)

    local = agent_trainer(play)
    for part in (local.model, local.tokenizer):
        part.save_pretrained(tmp_path)
    with serving(tmp_path) as (url, _):
        (step,) = agent_trainer(play, config={"vllm_server_base_url": url, "max_prompt_length": 300}).train()
    assert step["episodes/failed"] == 0 and step[GAP] < 1e-3 and step["grad_norm"] > 0


PROGRAM = """\
import json, os, subprocess, sys, time
from urllib.request import Request, urlopen


def ask(base_url, api_key, *texts):
    body = {"messages": [{"role": "user", "content": text} for text in texts], "max_tokens": 4}
    request = Request(base_url + "/chat/completions", json.dumps(body).encode(), {"Authorization": "Bearer " + api_key})
    return json.load(urlopen(request))["choices"][0]["message"]["content"]


def play(base_url, api_key, prompt, ending=""):
    return ask(base_url, api_key, "so far " + ask(base_url, api_key, prompt)) + ending


if __name__ == "__main__":
    row = json.load(sys.stdin)
    said = play(os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], row["prompt"])
    if "pids" in row:
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
        with open(row["pids"], "a") as file:
            print(os.getpid(), child.pid, file=file)
    print("a line of its log")
    time.sleep(row.get("sleep", 0))
    assert not row.get("fails"), "it went wrong"
    print(row.get("prints") or json.dumps({"completion": said, "reward": len(set(said))}))
"""


def write_agent(folder, agent):
    (write_project(folder) / "agent.py").write_text(PROGRAM)
    config = "{steps: 2, prompts_per_batch: 2, group_size: 2, learning_rate: 1e-2, device: cpu}"
    recipe = f"model: tiny\ndata: rows.jsonl\nagent: {agent}\nobjective: grpo\nconfig: {config}\n"
    (folder / "recipe.yaml").write_text(recipe + "rewards: [rewards.py:noisy]\n" * ("command" not in agent))


@pytest.mark.parametrize("agent", ["{'agent.py:play': {ending: x}}", f"{{command: ['{sys.executable}', agent.py]}}"])
def test_a_recipe_is_checked_trained_evaluated_and_run_again(tmp_path, agent):
    (project := tmp_path / "project").mkdir()
    write_agent(project, agent)
    checked = finished_command(tmp_path, "train", "project/recipe.yaml", "--check")
    assert "Calls: 8, of which 4 started a later branch" in checked.stdout and "Branch 2" in checked.stdout
    assert finished_command(tmp_path, "train", "project/recipe.yaml", "--output_dir", "run").returncode == 0
    assert finished_command(tmp_path, "eval", "project/recipe.yaml", "--data", "project/rows.jsonl").returncode == 0
    (project / "agent.py").unlink()
    assert finished_command(tmp_path, "train", "run/recipe.yaml", "--output_dir", "again").returncode == 0
    first, again = (read_lines(tmp_path / name / "rollouts.jsonl")[0]["rollouts"] for name in ("run", "again"))
    assert [each["completion"] for each in first] == [each["completion"] for each in again]
    assert all(each["completion"].endswith("x") or each["rewards"]["agent"] is not None for each in first)


def _are_gone(file):
    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, map(int, file.read_text().split())))


def test_a_programs_last_line_is_its_result_and_its_processes_end_with_its_episode(tmp_path, capsys):
    (program := tmp_path / "agent.py").write_text(PROGRAM)
    pids, agent = tmp_path / "pids", {"command": [sys.executable, program]}
    cells = [{"prints": "7.50"}, {"prints": '"two\\nlines"'}, {"fails": True}, {"sleep": 600}]
    trainer = trainer_of(agent, episode_timeout=4)
    with pytest.warns(GroupwiseWarning) as warned, trainer._run.in_use():
        groups = trainer.sample([{"prompt": "say", "PIDs ": pids} | each for each in cells], group_size=1)
        assert len(pids.read_text().split()) == 8 and _are_gone(pids)
    assert [(each.rollouts[0].text, each.rollouts[0].failed) for each in groups] == [
        *(("7.50", False), ("two\nlines", False)),
        *(("", True), ("", True)),
    ]
    assert "ended with status 1: AssertionError: it went wrong" in str(warned[0].message)
    assert "Traceback" in capsys.readouterr().err


def test_programs_end_when_the_trainer_is_killed(tmp_path):
    write_agent(tmp_path, f"{{command: ['{sys.executable}', agent.py]}}")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "say", "pids": "pids", "sleep": 600}))
    (pids := tmp_path / "pids").touch()
    process = started(command, tmp_path, "train", "recipe.yaml")
    wait_until(lambda: len(pids.read_text().split()) == 8, 60)
    os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: _are_gone(pids), 30)
