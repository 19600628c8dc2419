"""The table of fields, and what scripts import beside the trainer."""

import dataclasses
import inspect
import os
import pickle

import pytest
from datasets import Dataset
from transformers import HfArgumentParser

from groupwise import GroupwiseError
from groupwise.compat.trl import fields, rewards
from tests.compat.trl.sides import ours, theirs
from tests.shared import ROOT


def defaults(kind):
    return {each.name: each.default for each in dataclasses.fields(kind) if each.init}


def test_the_table_names_each_of_trls_fields_once_and_makes_the_page():
    names = [name for entry in fields.TABLE for name in entry.names.split()]
    assert sorted(names) == sorted(defaults(theirs().GRPOConfig))
    assert (ROOT / "docs/trl-fields.md").read_text() == fields.page() + "\n"


@pytest.mark.parametrize("name", ["GRPOConfig", "ModelConfig", "ScriptArguments", "DatasetMixtureConfig"])
def test_the_fields_and_defaults_are_trls(name):
    automatic = {"torch_compile": None} if name == "GRPOConfig" else {}
    assert defaults(getattr(ours, name)) == defaults(getattr(theirs(), name)) | automatic


def test_the_signatures_are_trls():
    def parameters(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    assert sorted(rewards.__all__) == sorted(
        name for name in pytest.importorskip("trl.rewards").__all__ if not name.endswith("_rewards")
    )
    for name in rewards.__all__:
        assert parameters(getattr(ours, name)) == parameters(getattr(theirs().rewards, name))
    for method in ("__init__", "train", "evaluate", "create_model_card"):
        assert parameters(getattr(ours.GRPOTrainer, method)) == parameters(getattr(theirs().GRPOTrainer, method))


def test_a_refused_field_is_named_and_so_is_one_that_the_table_lacks(monkeypatch):
    monkeypatch.delitem(fields.BY_NAME, "label_names")
    for name in ["label_names", *(name for name, entry in fields.BY_NAME.items() if entry.fate == fields.REFUSED)]:
        with pytest.raises(GroupwiseError, match=f"^{name}=.* is not supported.*Remove it"):
            ours.GRPOConfig(**{name: not defaults(ours.GRPOConfig)[name]})


@pytest.mark.parametrize(
    "sizes", [{"gradient_accumulation_steps": 3}, {"generation_batch_size": 32}, {"steps_per_generation": 2}], ids=min
)
def test_the_sizes_are_resolved_as_trl_does(sizes):
    own, expected = (side.GRPOConfig(use_cpu=True, **sizes) for side in (ours, theirs()))
    for config in (own, dataclasses.replace(own), pickle.loads(pickle.dumps(own))):
        assert config.generation_batch_size == expected.generation_batch_size
        assert config.steps_per_generation == expected.steps_per_generation


@pytest.mark.parametrize(
    "sizes", [{"generation_batch_size": 12}, {"num_generations": 3}, {"num_generations": 1}], ids=str
)
def test_sizes_that_do_not_divide_are_refused(sizes):
    with pytest.raises(GroupwiseError, match=min(sizes)):
        ours.GRPOConfig(**sizes)


def test_transformers_parser_fills_the_config_and_a_subclass_of_it():
    @dataclasses.dataclass
    class Mine(ours.GRPOConfig):
        epsilon_hi: float = 0.0

    line = "--reward_weights 1 0.5 --beta 0.1 --no_shuffle_dataset --scale_rewards none --epsilon_hi 2 --report_to none"
    (config,) = HfArgumentParser(Mine).parse_args_into_dataclasses(
        [*line.split(), "--generation_kwargs", '{"top_k": 3}']
    )
    assert (config.reward_weights, config.beta, config.shuffle_dataset) == ([1, 0.5], 0.1, False)
    assert (config.generation_kwargs, config.epsilon_hi, config.report_to) == ({"top_k": 3}, 2, [])


def test_the_parser_reads_a_file_and_makes_trls_configs(tmp_path, monkeypatch):
    monkeypatch.setenv("SET_BY_THE_FILE", "")
    (tmp_path / "c.yaml").write_text("env: {SET_BY_THE_FILE: 1}\nlora_r: 4\nlora_alpha: 2\nuse_peft: true\nspare: 7")
    line = "--lora_r 8 --config c.yaml --load_in_4bit --use_bnb_nested_quant --lora_target_modules q_proj v_proj --x 1"

    def parsed(side):
        parser = side.TrlParser(side.ModelConfig)
        model, left = parser.parse_args_and_config(line.split(), return_remaining_strings=True)
        return left, side.get_peft_config(model).to_dict(), side.get_quantization_config(model).to_dict()

    left, adapter, _ = own = parsed(ours)
    assert (left, adapter["r"], adapter["lora_alpha"]) == (["--spare", "7", "--x", "1"], 8, 2)
    assert os.environ["SET_BY_THE_FILE"] == "1"
    assert own == parsed(theirs())
    with pytest.raises(GroupwiseError, match="nothing takes: --spare"):
        ours.TrlParser(ours.ModelConfig).parse_args_and_config(["--config", "c.yaml"])


def test_the_parser_reads_values_as_a_recipe_does(tmp_path):
    lines = "learning_rate: 1e-6\nmax_steps: 0100\noutput_dir: 1.10\nsave_strategy: no\nreport_to: none\nrun_name: None"
    (tmp_path / "c.yaml").write_text(f"{lines}\nscale_rewards: false\nuse_cpu: true")
    (args,) = ours.TrlParser(ours.GRPOConfig).parse_args_and_config(["--config", "c.yaml"])
    assert (args.learning_rate, args.max_steps, args.output_dir, args.save_strategy) == (1e-6, 100, "1.10", "no")
    assert (args.report_to, args.run_name, args.scale_rewards) == ([], None, "none")


@pytest.mark.parametrize("fractions", [("null", "null"), (1, 3)], ids=["whole", "fractions"])
def test_a_mixture_of_datasets_is_trls(tmp_path, monkeypatch, fractions):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    lines = ["datasets:"]
    for name, fraction in zip("ab", fractions, strict=True):
        Dataset.from_list([{"prompt": f"{name}{n}", name: n} for n in range(7)]).to_parquet(f"{name}/train.parquet")
        lines.append(f"- {{path: {name}, columns: [prompt], fraction: {fraction}}}")
    (tmp_path / "c.yaml").write_text("\n".join(lines))

    def mixed(side):
        (mixture,) = side.TrlParser(side.DatasetMixtureConfig).parse_args_and_config(["--config", "c.yaml"])
        return side.get_dataset(mixture)["train"].to_list()

    assert mixed(ours) == mixed(theirs())
    assert len(mixed(ours)) == (9 if fractions[0] == 1 else 14)


TEXTS = [
    r"\boxed{\frac{1}{2}}",
    r"<think>\boxed{1}</think> \boxed{0.5}",
    "0.5",
    "<think>a<think></think>",
    " <think></think>",
    r"<think></think>\boxed{2}",
]
BATCH = {
    "completions": [[{"role": "assistant", "content": text}] for text in TEXTS],
    "solution": [r"$\frac{1}{2}$"] * 5 + ["none"],
    "completion_ids": [[1], [1, 2, 1, 2, 1], [3] * 9, list(range(7)), list(range(12)), []],
}


@pytest.mark.parametrize(("name", "settings"), [
    ("accuracy_reward", None), ("reasoning_accuracy_reward", None), ("think_format_reward", None),
    ("get_cosine_scaled_reward", (8,)), ("get_repetition_penalty_reward", (2, -0.5)),
    ("get_soft_overlong_punishment", (9, 4)), ("get_soft_overlong_punishment", (7, 0)),
])  # fmt: skip
def test_a_reward_gives_trls_values(name, settings):
    def result(module):
        function = getattr(module, name) if settings is None else getattr(module, name)(*settings)
        function, extras = pickle.loads(pickle.dumps(function)), {}
        return function(**BATCH, log_extra=extras.__setitem__), function.__name__, extras

    (values, *rest), (expected, *their_rest) = result(rewards), result(pytest.importorskip("trl.rewards"))
    assert values == pytest.approx(expected)
    assert len(set(values)) > 1
    assert rest == their_rest
