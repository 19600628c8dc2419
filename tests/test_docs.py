"""The manual's examples run, and it names every option and metric."""

import re
import sys
from dataclasses import fields
from importlib import import_module
from inspect import signature
from operator import attrgetter
from runpy import run_path

import pytest
from pandas import DataFrame
from typer.testing import CliRunner

from groupwise import Objective, Source, TrainConfig, Trainer
from groupwise.cli.main import app
from groupwise.cli.recipe import read_recipe
from groupwise.compat.trl.settings import Shape
from groupwise.objective.objective import option_names
from groupwise.objective.surrogates import SURROGATES
from groupwise.recipe_files import imported
from scripts import api_reference
from tests.chats import chat, chat_tokenizer, chat_trainer
from tests.envs.agents.policies import branching
from tests.runs import read_lines
from tests.servers import saved, served_model, serving
from tests.shared import ROOT
from tests.tiny import ID, SMOLLM, Echo, rows, tiny_model, tiny_tokenizer, tiny_trainer
from tests.tiny_vision import tiny_vision_model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TINY_AND_REAL = ["tiny", pytest.param("real", marks=pytest.mark.slow)]
OF_OPTIONS = (
    "training",
    "data",
    "models",
    "rewards",
    "agents",
    "evaluation",
    "resuming",
    "gpus",
    "scaling",
    "distillation",
    "constraints",
)


def page(name):
    return (ROOT / name).read_text()


def examples(name, language="python"):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL))


def run_examples(name):
    defined = {}
    exec(examples(name), defined)
    return defined


def stand_in(name, *parts):
    """A folder of a hub model's name is loaded in its place."""
    for part in parts:
        part.save_pretrained(name)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.real_model
@pytest.mark.parametrize("model", TINY_AND_REAL)
def test_the_readme(tmp_path, model):
    if model == "tiny":  # it writes only digits, so that some of its answers are right
        tiny = tiny_model("phi")
        tiny.lm_head.weight.data *= 0.1
        tiny.lm_head.bias.data[[ID[digit] for digit in "0123456789"]] = 9
        stand_in(SMOLLM, tiny, tiny_tokenizer())
    rewards = [step["reward"] for step in run_examples("README.md")["history"]]
    assert sum(rewards[-6:]) > (3 if model == "real" else 0.5) * sum(rewards[:6]) > 0
    assert (tmp_path / "model/model.safetensors").exists()


def test_the_objectives_and_rewards_examples_train(own_registries):
    objective, rewards = run_examples("docs/objective.md")["mine"], run_examples("docs/rewards.md")
    data = [{"prompt": "say a", "answer": "a"}]
    history = tiny_trainer(data=data, rewards=[rewards["correct"], rewards["short"]], objective=objective).train()
    assert history[0]["grad_norm"] > 0


@pytest.mark.real_model
def test_the_data_examples():
    defined = run_examples("docs/data.md")
    assert defined["history"][0]["grad_norm"] > 0
    assert tiny_trainer(data=defined["mix"], prompts_per_batch=4, steps=1).train()[0]["epoch"] == 2


@pytest.mark.real_model
@pytest.mark.parametrize("model", TINY_AND_REAL)
def test_the_tools_and_environments_examples(model):
    if model == "tiny":
        stand_in(SMOLLM, tiny_model(vocab_size=len(chat_tokenizer())), chat_tokenizer())
    defined = run_examples("docs/agents.md")
    assert [defined["with_an_agent"][0][f"episodes/{name}"] for name in ("mean_turns", "branching_calls")] == [2, 0]
    assert "rewards/thrifty/mean" in defined["shopping"][0]
    assert "tools/call_frequency" in defined["with_tools"][0]
    assert defined["in_an_environment"][0]["episodes/mean_turns"] > 1
    assert defined["held_out"]["prompts"] == 4


@pytest.mark.real_model
@pytest.mark.parametrize("model", TINY_AND_REAL)
def test_the_vision_example(model):
    if model == "tiny":
        stand_in(SMOLVLM, *tiny_vision_model("idefics3"))
    assert run_examples("docs/models.md")["history"][0]["completions/max_length"] > 1


@pytest.mark.parametrize(("name", "key", "others"), [
    ("data", "data", "rewards: [final_number]"),
    ("rewards", "rewards", "data: train.csv"),
    ("agents", "environment", ""),
])  # fmt: skip
def test_the_parts_of_recipes(tmp_path, name, key, others):
    (tmp_path / "recipe.yaml").write_text(f"model: mine\n{others}\n{examples(f'docs/{name}.md', 'yaml')}")
    assert read_recipe(tmp_path / "recipe.yaml")[key]


@pytest.mark.real_model
@pytest.mark.parametrize("model", TINY_AND_REAL)
def test_the_distillation_and_constraint_examples(model):
    if model == "tiny":
        for seed, name in enumerate((SMOLLM.replace("135M", "360M"), SMOLLM)):
            stand_in(name, tiny_model(seed=seed, vocab_size=len(chat_tokenizer())), chat_tokenizer())
    assert all(step["grad_norm"] > 0 for step in run_examples("docs/distillation.md")["history"])
    assert all(re.fullmatch(r'\{"sum": \d\d?\}', text) for text in run_examples("docs/constraints.md")["texts"])


def test_the_optimizer_and_group_reward_examples():
    optimizer, reward = (
        run_examples("docs/training.md")["muon_with_adamw"],
        run_examples("docs/rewards.md")["shortest_wins"],
    )
    assert tiny_trainer(rewards=reward, optimizer=optimizer).train()[0]["weight_change"] > 0


def test_the_own_loop(tmp_path):
    stand_in(SMOLLM, tiny_model(), tiny_tokenizer())
    assert [step["step"] for step in run_examples("docs/own-loop.md")["trainer"].history] == [1, 2]
    assert (tmp_path / "runs/mine/checkpoints/step-2").is_dir()


@pytest.mark.parametrize("model", TINY_AND_REAL)
@pytest.mark.parametrize(
    ("name", "metric"), [("process_reward", "right_tokens"), ("supervised_mix", "reward"), ("best_of_n", "reward")]
)
def test_the_example_programs(name, metric, model):
    program = page(f"examples/{name}.py")
    assert len(program.splitlines()) < 40 and not re.search(r"\._|from groupwise", program)
    if model == "tiny":
        stand_in(SMOLLM, tiny_model(), tiny_tokenizer())
    history = run_path(ROOT / f"examples/{name}.py")["trainer"].history
    assert len(history) == 15 and all(metric in step for step in history) and history[0]["grad_norm"] > 0
    if model == "real":
        assert sum(step[metric] for step in history[-3:]) > sum(step[metric] for step in history[:3])


def test_the_api_reference_is_that_of_the_docstrings():
    assert page("docs/api.md") == api_reference.page(), "run python -m scripts.api_reference"


def test_the_walk_through_names_real_functions():
    named = re.findall(r"^\| `([\w.]+)` \| `([\w/]+)\.py` \|", page("docs/architecture.md"), re.MULTILINE)
    assert len(named) > 15
    for name, file in named:
        assert callable(attrgetter(name)(import_module(f"groupwise.{file.replace('/', '.')}")))


def test_no_package_has_more_than_20_files():
    packages = [file.parent for file in ROOT.glob("src/groupwise/**/__init__.py")]
    assert packages and [each.name for each in packages if len(list(each.glob("*.py"))) > 20] == []


def test_the_example_recipe(tmp_path):
    (tmp_path / "my_rewards.py").write_text(examples("docs/rewards.md"))
    (tmp_path / "recipe.yaml").write_text(examples("docs/training.md", "yaml"))
    assert read_recipe(tmp_path / "recipe.yaml")["objective"] == Objective.preset("gspo", beta=0.01)


def test_the_moved_unsloth_notebook(tmp_path):
    stand_in(SMOLLM, tiny_model(), tiny_tokenizer())
    assert run_examples("docs/migrating.md")["trainer"].state.global_step == 2
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


def test_the_moved_verl_job(tmp_path):
    stand_in("Qwen/Qwen3-8B", tiny_model(), tiny_tokenizer())
    row = {"prompt": chat("say"), "data_source": "mine", "reward_model": {"style": "rule", "ground_truth": "7"}}
    for name in ("train", "test"):
        DataFrame([row | {"extra_info": {"index": n}} for n in range(4)]).to_parquet(f"{name}.parquet")
    (tmp_path / "reward.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return {'score': len(set(solution_str)), 'gold': int(ground_truth), 'index': extra_info['index']}"
    )
    (tmp_path / "job.yaml").write_text(examples("docs/migrating.md", "yaml"))
    small = "--steps 4 --prompts_per_batch 4 --max_new_tokens 6 --max_prompt_length 99 --reward_workers 1"
    assert CliRunner().invoke(app, ["train", "job.yaml", *small.split()], catch_exceptions=False).exit_code == 0
    first = read_lines(tmp_path / "runs/moved/metrics.jsonl")[0]
    assert (first["rewards/compute_score/gold"], first["rewards/compute_score/index"]) == (7, 1.5)
    built_in = "--rewards [final_number] --evaluate None --eval_steps None --output_dir other --check"
    words = ["train", "job.yaml", *small.split(), *built_in.split()]
    assert "Reward final_number: mean" in CliRunner().invoke(app, words, catch_exceptions=False).stdout


def test_the_first_run(tmp_path):
    """On a tiny model in place of the one that the page names."""
    tiny_model().save_pretrained("tiny"), tiny_tokenizer().save_pretrained("tiny")
    (tmp_path / "task.py").write_text(examples("docs/first-run.md"))
    (tmp_path / "sums.yaml").write_text(examples("docs/first-run.md", "yaml").replace(SMOLLM, "tiny"))
    commands = [line.split()[1:] for line in examples("docs/first-run.md", "sh").replace(SMOLLM, "tiny").splitlines()]
    expected = ["Signal:", "Held out, after training", "report.html", "A - B"]
    expected += ["rows were added", "report.html", "Saved the model of step"]
    for words, want in zip(filter(None, commands), expected, strict=True):
        if "--resume_from" in words:
            added = re.search(r"Add the line `(.*?)` to `task.py`", page("docs/first-run.md"))[1]
            (tmp_path / "task.py").write_text(f"{examples('docs/first-run.md')}\n{added}\n")
            sys.modules.pop(imported(tmp_path / "task.py").__name__)  # as in a new process
        assert want in CliRunner().invoke(app, words, catch_exceptions=False).output
    assert [each["step"] for each in read_lines(tmp_path / "runs/sums-2/metrics.jsonl")] == list(range(21, 31))
    assert "Answer with one equation" in (tmp_path / "sums-model/README.md").read_text()
    again = read_recipe(tmp_path / "runs/sums/recipe.yaml")
    assert (len(again["data"]), again["config"].steps) == (630, 20)


def test_every_link_leads_somewhere():
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for file in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```|`.*?`", "", file.read_text(), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = file.parent / name if name else file
            assert target.exists() and (not anchor or anchor in anchors(target)), (file.name, name, anchor)


def test_every_option_is_documented():
    options = {name for surrogate in SURROGATES for name in Objective(surrogate=surrogate).options}
    assert [name for name in options if f"`{name}`" not in page("docs/objective.md")] == []
    manual = "".join(page(f"docs/{name}.md") for name in OF_OPTIONS)
    assert [name for name in TrainConfig.names() if f"`{name}`" not in manual] == []


def test_the_table_of_trls_options_has_only_real_names():
    """Each of our names must belong to the class that its table's heading names."""
    trl = pytest.importorskip("trl")
    arguments = set(signature(trl.GRPOTrainer).parameters)
    real_in_trl = arguments | {field.name for field in fields(trl.GRPOConfig)}
    real_here = {
        "Trainer": signature(Trainer).parameters,
        "TrainConfig": TrainConfig.names(),
        "Objective": option_names(),
        "Options with no counterpart": (),
    }
    listed = set()
    for section in page("docs/trl-options.md").split("\n## "):
        heading = section.splitlines()[0]
        for left, right in re.findall(r"^\| (.*?) \| (.*?) \|", section, re.MULTILINE)[1:]:
            theirs = re.findall(r"`(.*?)`", left)
            ours = theirs if right == "The same" else re.findall(r"`(.*?)`", right)
            assert theirs and bool(ours) == (right != "None"), left
            assert [name for name in theirs if name not in real_in_trl] == []
            assert [name for name in ours if name not in real_here[heading]] == []
            listed.update(theirs)
    assert arguments - listed == set()


def test_the_batch_sizes_beside_trls():
    """The drop-in, which is tested against TRL's own steps, must come to the same sizes."""
    pytest.importorskip("trl")
    defined = run_examples("docs/trl-options.md")
    theirs, ours = defined["theirs"], defined["ours"]
    shape = Shape.of(theirs, range(1600))
    assert theirs.generation_batch_size == ours.prompts_per_batch * ours.group_size == 128
    assert (shape.generation_prompts, shape.shares) == (ours.prompts_per_batch, ours.steps_per_generation)
    assert shape.steps_per_epoch == 200
    assert Objective.from_trl(theirs) == Objective.preset("dapo", epsilon_high=None, mask_truncated_completions=False)


def test_the_documented_metrics_are_the_logged_ones(tmp_path):
    def page_count(title: str):
        return 1

    options = {"beta": 0.1, "entropy_coef": 0.1, "sampler_correction_mode": "token_mask"}
    objectives = [Objective.preset(name, **options) for name in ("grpo", "cispo", "vespo")]
    trainers = [tiny_trainer(objective=objective, steps=1, resample_rounds=1) for objective in objectives]
    trainers += [
        chat_trainer(
            environment=Echo, tools=[page_count], config={"max_turn_tokens": 2, "on_reward_error": "unscored"}
        ),
        tiny_trainer(tiny_model("mixtral"), steps=1),
        tiny_trainer(agent=branching, steps=1, max_new_tokens=80),
        tiny_trainer(objective="distill", teacher=tiny_model(seed=1), steps=1),
        tiny_trainer(data=[Source([{"prompt": each, "data_source": "mine"}]) for each in "ab"], steps=1),
        chat_trainer(conversations=[{"messages": chat("Hi", "Hello")}]),
    ]
    logged = {name.replace("environment", "vowels") for trainer in trainers for name in trainer.train()[0]}
    with serving(saved(tmp_path)) as (url, _):
        ahead = tiny_trainer(served_model(), steps=1, evaluate=rows(1), vllm_server_base_url=url, max_staleness=1)
        logged |= {re.sub("eval/.*", "eval/vowels", name) for name in ahead.train()[0]}
    logged = {re.sub(r"^sources/\d", "sources/vowels", name).replace("/mine/", "/<value>/") for name in logged}
    first_cells = "".join(re.findall(r"^\|([^|]*)\|", page("docs/metrics.md"), re.MULTILINE))
    assert set(re.findall(r"`(.*?)`", first_cells.replace("<name>", "vowels"))) == logged
