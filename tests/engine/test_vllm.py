"""Training with a server as the sampler. With GROUPWISE_VLLM set, the server is vLLM itself."""

import math
from functools import partial

import pytest
import torch

from groupwise import GroupwiseError, GroupwiseWarning, Objective
from groupwise.model import export
from tests.processes import on_ranks
from tests.runs import kept_steps, read_lines, stopped
from tests.servers import saved, served_model, serving
from tests.tiny import ID, Echo, alone, answers, guided_tokenizer, rows, tiny_tokenizer, tiny_trainer

GAP = "sampling/sampling_logp_difference/max"
LORA = {"r": 4, "target_modules": "all-linear"}
ROUNDING = 1e-3


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with serving(saved(tmp_path_factory.mktemp("served"))) as (address, _):
        yield address


def served_trainer(url, model=None, **options):
    return tiny_trainer(model or served_model(), vllm_server_base_url=url, **{"max_new_tokens": 5} | options)


def drawn(folder):
    return [[each["completion_ids"] for each in group["rollouts"]] for group in read_lines(folder / "rollouts.jsonl")]


def assert_follows_the_updates(history, rounding=ROUNDING):
    assert all(step[GAP] < rounding and step["grad_norm"] > 0 for step in history)


def test_the_server_follows_the_updates_of_tied_weights_and_forgets_cached_prompts(url):
    long = [{"prompt": "say a b c " * 30}]  # it fills whole blocks of the cache
    history = served_trainer(url, data=long, steps=3, prompts_per_batch=1, temperature=0.7).train()
    assert_follows_the_updates(history)
    assert history[-1]["sampling/surviving_weight"] == pytest.approx(1, abs=ROUNDING)


@pytest.mark.parametrize("temperature", [0, 1])
def test_ids_that_the_tokenizer_lacks_are_drawn_again(url, temperature):
    narrow = tiny_tokenizer()
    narrow.get_vocab = lambda: {str(token): token for token in range(20)}
    groups, _ = answers(served_trainer(url, tokenizer=narrow), rows(4), 1, temperature=temperature, stop_token_ids=())
    assert 6 <= max(token for group in groups for token in group.rollouts[0].token_ids) < 20


def test_an_adapter_is_merged_for_a_server_that_takes_none(url):
    assert_follows_the_updates(served_trainer(url, peft_config=LORA).train())


def test_an_adapter_is_sent_alone(tmp_path):
    with serving(saved(tmp_path / "served", "llama"), adapters=True) as (url, _):
        trainer = served_trainer(url, served_model("llama"), peft_config=LORA, steps=4, output_dir=tmp_path / "run")
        assert_follows_the_updates(trainer.train(), rounding=0.02)  # vLLM keeps adapters in half precision
        assert trainer._run.worker.backend.weights.server.target["model"].startswith(".for-vllm")
        assert not list(tmp_path.glob("run/.for-vllm*"))
        with pytest.warns(GroupwiseWarning, match="has another base model. It gets whole weights"):
            assert_follows_the_updates(served_trainer(url, served_model("llama", seed=1), peft_config=LORA).train())


def test_fused_experts_are_sent_split(tmp_path):
    with serving(saved(tmp_path, "qwen3_moe")) as (url, _):
        with pytest.raises(GroupwiseError, match="replay_routing=True cannot .* --enable-return-routed-experts"):
            served_trainer(url, served_model("qwen3_moe"), replay_routing=True)
        with pytest.warns(GroupwiseWarning, match="does not say which experts"):
            trainer = served_trainer(url, served_model("qwen3_moe"))
        if trainer._run.worker.backend.weights._about.on_cpu:  # where vLLM 0.28.0 garbles even its own checkpoint
            with pytest.raises(GroupwiseError, match="cannot reload experts"):
                trainer.train()
        else:
            assert_follows_the_updates(trainer.train())


def test_the_experts_that_the_server_chose_are_replayed(tmp_path):
    with serving(saved(tmp_path, "qwen3_moe"), routes=True) as (url, _):
        episodes = {"environment": Echo, "max_new_tokens": 80, "max_turn_tokens": 3}
        (step,) = served_trainer(url, served_model("qwen3_moe"), steps=1, **episodes).train()
    # Experts of another token or layer would give other log-probs.
    assert step["sampling/routing_mismatch"] == 0 and step[GAP] < ROUNDING and step["episodes/mean_turns"] > 1


@pytest.mark.parametrize("filters", [{"top_k": 3}, {"top_p": 0.5, "min_p": 0.1}])
def test_the_set_that_the_server_drew_from_is_rebuilt(url, filters):
    first, second = served_trainer(url, num_iterations=2, **filters).train()
    assert first[GAP] < ROUNDING and second[GAP] < ROUNDING and second["ppo_kl"] != 0
    with pytest.warns(GroupwiseWarning, match="biases the gradient"):
        assert served_trainer(url, steps=1, filter_correction=False, **filters).train()[0][GAP] > 0.5


@pytest.mark.parametrize("option", [{"constraint": {"regex": "a+"}}, {"thinking_budget": 1}])
def test_what_the_server_cannot_apply_exactly_is_refused(url, option):
    with pytest.raises(GroupwiseError, match="Remove those filters, or set engine to builtin"):
        served_trainer(url, top_k=5, **option)


@pytest.mark.parametrize("most_listed", [1024, 0])
def test_a_constraint_gives_each_token_its_probability_among_the_allowed(url, monkeypatch, most_listed):
    monkeypatch.setattr("groupwise.engine.vllm.guided._MOST_ALLOWED", most_listed)
    tokenizer, letters = tiny_tokenizer(), "cdefghijklmnopqrstuvwxyz"
    tokenizer.backend_tokenizer.decoder = guided_tokenizer().backend_tokenizer.decoder
    trainer = served_trainer(url, tokenizer=tokenizer, constraint={"regex": "[c-z]"}, temperature=0.5, steps=1)
    (group,) = trainer.sample(rows(1), group_size=150)
    logits = trainer.model(torch.tensor([group.prompt.token_ids])).logits[0, -1].detach()
    chances = (logits[[ID[letter] for letter in letters]] / 0.5).softmax(0)
    counts = torch.tensor([sum(each.text == letter for each in group.rollouts) for letter in letters])
    assert counts.sum() == 150 and ((counts - 150 * chances).abs() < 4 * (150 * chances).sqrt() + 1).all()
    for rollout, logps in zip(group.rollouts, trainer.logprobs([group]), strict=True):
        assert float(logps[0]) == pytest.approx(math.log(chances[letters.index(rollout.text)]), abs=ROUNDING)
        assert rollout.logps[0] == pytest.approx(
            float(logps[0]) if most_listed else math.nan, abs=ROUNDING, nan_ok=True
        )


def test_a_server_that_dies_gives_a_message_and_a_checkpoint(tmp_path):
    with serving(saved(tmp_path / "served")) as (url, kill):
        dies = [lambda metrics: metrics["step"] == 2 and kill()]
        trainer = served_trainer(url, steps=3, output_dir=tmp_path / "run", callbacks=dies)
        with pytest.raises(GroupwiseError, match="vLLM server at .* cannot be reached"):
            trainer.train()
    assert_follows_the_updates(trainer.history)
    assert kept_steps(tmp_path / "run") == [2]


def test_members_differ_and_the_seed_decides(url, tmp_path):
    for name, seed in (("first", 0), ("again", 0), ("other", 1)):
        served_trainer(url, data=rows(1), seed=seed, steps=1, stop_token_ids=(), output_dir=tmp_path / name).train()
    first = drawn(tmp_path / "first")
    assert len({tuple(tokens) for group in first for tokens in group}) == 8
    assert first == drawn(tmp_path / "again") != drawn(tmp_path / "other")


def test_a_resumed_run_sends_its_weights_first_and_keeps_its_reference(url, tmp_path):
    make = partial(served_trainer, url, objective=Objective(beta=0.1), steps=3)
    straight = make().train()
    stopped(make, 2, output_dir=tmp_path)
    served_trainer(url, served_model(seed=1), steps=1).train()
    resumed = make(output_dir=tmp_path).train()
    assert resumed[2][GAP] < ROUNDING
    assert resumed[2]["kl"] == pytest.approx(straight[2]["kl"], rel=1e-3) and straight[2]["kl"] > 0.01


def test_episodes_stop_strings_and_greedy_evaluation(url):
    trainer = served_trainer(url, environment=Echo, max_new_tokens=80, max_turn_tokens=3, stop_strings=["b"], steps=1)
    (step,) = trainer.train()
    assert step[GAP] < ROUNDING and step["episodes/mean_turns"] > 1
    own = tiny_trainer(trainer.model, environment=Echo, max_new_tokens=80, max_turn_tokens=3, stop_strings=["b"])
    assert trainer.evaluate(rows(2), temperature=0) == own.evaluate(rows(2), temperature=0)


@pytest.mark.filterwarnings("ignore:Sampling with top_k", "ignore:The sampler correction")
def test_log_probs_are_those_after_the_filters(url, tmp_path):
    (step,) = served_trainer(url, top_k=1, steps=1, output_dir=tmp_path).train()
    assert {logp for g in read_lines(tmp_path / "rollouts.jsonl") for r in g["rollouts"] for logp in r["logps"]} == {0}
    assert step["completions/max_length"] > 0


@pytest.mark.parametrize("max_staleness", [1, 2])
def test_each_token_records_the_weights_that_wrote_it(url, tmp_path, monkeypatch, max_staleness):
    monkeypatch.setattr("groupwise.rollout.backends._TOKENS_BETWEEN_NEW_WEIGHTS", 2)
    models = [served_model()]

    def keep(_metrics):
        models.append(served_model())
        models[-1].load_state_dict(trainer.model.state_dict())

    trainer = served_trainer(url, max_staleness=max_staleness, steps=4, output_dir=tmp_path, callbacks=[keep])
    history, groups = trainer.train(), read_lines(tmp_path / "rollouts.jsonl")
    assert 1 <= max(step["sampling/staleness/max"] for step in history) <= max_staleness
    assert sorted(group["source"] for group in groups) == sorted({group["source"] for group in groups})
    for group in groups:
        for each in group["rollouts"]:
            by_version = [alone(model, group["prompt_ids"], each["completion_ids"])[0].tolist() for model in models]
            want = [by_version[version][place] for place, version in enumerate(each["policy_versions"])]
            assert each["logps"] == pytest.approx(want, abs=ROUNDING)


@pytest.mark.parametrize(
    ("renamed", "message"),
    [
        (lambda name: name.replace("model.norm", "model.nrom"), "refused /collective_rpc"),
        (lambda name: None if "mlp" in name else name, "although it was sent the weights"),
    ],
    ids=["unknown", "left out"],
)
def test_weights_that_do_not_arrive_are_an_error(tmp_path, monkeypatch, renamed, message):
    def exported(*arguments):
        return [{renamed(name): each for name, each in part.items() if renamed(name)} for part in whole(*arguments)]

    whole = export.exported
    monkeypatch.setattr(export, "exported", exported)
    with serving(saved(tmp_path)) as (url, _), pytest.raises(GroupwiseError, match=message):
        served_trainer(url, served_model(seed=1)).train()


def on_a_rank(url, folder):
    served_trainer(url, fsdp=True, max_staleness=1, steps=3).train()
    return served_trainer(url, fsdp=True, output_dir=folder).train()


def test_sharded_ranks_share_a_server(url, tmp_path):
    assert_follows_the_updates(on_ranks(2, on_a_rank, url, tmp_path / "two")[0])
    served_trainer(url, output_dir=tmp_path / "one").train()
    assert drawn(tmp_path / "two") == drawn(tmp_path / "one")
