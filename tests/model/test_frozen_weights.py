"""Frozen weights are held once, in bfloat16 or 4 bits, and the start-up checks still tell a fault from rounding."""

import gc
import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from groupwise import GroupwiseError, Objective, TrainConfig
from groupwise.engine.speedups import with_speedups
from groupwise.engine.startup_check import choose_policy
from groupwise.model import backbone
from groupwise.model.backbone import Speedup
from groupwise.model.kernels import fused_linear
from groupwise.model.loading import ModelSource
from groupwise.model.policy import PlainPolicy, TreePolicy
from groupwise.model.precision import Precision, float32_compute
from groupwise.trainer.placement import Placement
from tests.engine.test_startup_check import with_an_undeclared_recurrence
from tests.model.test_scoring import branching_rows
from tests.processes import on_ranks
from tests.runs import stopped
from tests.tiny import ARCHITECTURES, alone, take_gradients, tiny_model, tiny_tokenizer, tiny_trainer, weights

pytestmark = pytest.mark.usefixtures("own_trials")

LORA = {"r": 4, "target_modules": "all-linear"}
NARROW = {"dtype": "bfloat16", "peft_config": LORA}
GAP = "sampling/sampling_logp_difference/mean"


def stored(folder, dtype=torch.bfloat16, **changes):
    tiny_model(**changes).to(dtype).save_pretrained(folder / "base")
    tiny_tokenizer().save_pretrained(folder / "base")
    return str(folder / "base")


def policy_of(trainer):
    return trainer._run.models.parallel.policy


@pytest.mark.filterwarnings("ignore:The model runs on padded rows", "ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", [kind for kind in ARCHITECTURES if kind != "mamba"])
def test_a_bfloat16_base_trains_on_the_path_that_it_has_in_float32(kind):
    trainer = tiny_trainer(tiny_model(kind), objective=Objective(beta=0.1), **NARROW)
    first, second = trainer.train()
    assert type(policy_of(trainer)) is type(choose_policy(tiny_model(kind)))
    assert {(p.requires_grad, p.dtype) for p in trainer.model.parameters()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    assert first["kl"] == 0 < second["kl"] and second[GAP] < 0.05


@pytest.mark.parametrize("checkpointing", [0, 1])
def test_its_log_probs_and_gradients_are_those_of_the_widened_model(checkpointing):
    def adapted():
        torch.manual_seed(0)
        return get_peft_model(
            tiny_model(initializer_range=0.05).bfloat16(), LoraConfig(init_lora_weights=False, **LORA)
        )

    twin, rows = adapted().float(), branching_rows()
    want = torch.cat([alone(twin, row.prompt, row.completion)[0] for row in rows])
    want.sum().backward()
    policy = policy_of(tiny_trainer(adapted(), dtype="bfloat16"))

    def errors(policy):
        logps = policy.logprobs(rows, 1.0, checkpointing=checkpointing)[0]
        logps.sum().backward()
        got = torch.cat([g.flatten() for name, g in take_gradients(policy.model).items() if "lora" in name])
        wanted = torch.cat([p.grad.flatten() for p in twin.parameters() if p.requires_grad])
        return (logps[logps != 0] - want).abs().max(), (got - wanted).norm() / wanted.norm()

    assert max(errors(policy)) < 0.05
    with float32_compute(policy.model):
        assert max(errors(replace(policy, bf16=False))) < 1e-4


def test_sampler_learner_and_reference_hold_one_copy_of_the_base(tmp_path):
    def count(*_):
        matrices = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
        wide = [
            each.untyped_storage() for each in matrices if each.ndim == 2 and each.shape[1] == 32 and len(each) > 1000
        ]
        held.append(sum({each.data_ptr(): each.nbytes() for each in wide}.values()))
        hook.remove()

    held, name = [], stored(tmp_path, intermediate_size=1001)
    trainer = tiny_trainer(name, objective=Objective(beta=0.1), steps=1, **NARROW)
    gc.collect()
    hook = trainer.model.get_base_model().model.norm.register_forward_hook(count)
    trainer.sample()
    assert held == [2 * 2 * 1001 * 32 * 2]  # layers, gate and up, bytes


def test_a_full_fine_tunes_reference_is_halved_and_resumes(tmp_path):
    make = partial(tiny_trainer, objective=Objective(beta=0.1), bf16=True, steps=3)
    straight = make()
    history = straight.train()
    assert straight._run.learner.reference.model.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    assert history[0]["kl"] == 0
    assert [step["kl"] for step in make(dtype="float32").train()] == [step["kl"] for step in history]
    for first, then in ((None, "float32"), ("float32", None)):
        stopped(make, 1, output_dir=tmp_path / str(first), dtype=first)
        (resumed := make(output_dir=tmp_path / str(first), dtype=then)).train()
        assert torch.equal(weights(resumed.model), weights(straight.model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_run_resumes_in_the_other_dtype_but_not_on_another_base(tmp_path, dtype):
    make = partial(tiny_trainer, stored(tmp_path, dtype), peft_config=LORA, steps=3, output_dir=tmp_path / "run")
    stopped(make, 1)
    stopped(make, 2, dtype="bfloat16")
    stored(tmp_path, dtype, seed=1)
    with pytest.raises(GroupwiseError, match="started from other weights"):
        make(dtype="bfloat16")
    stored(tmp_path, dtype)
    assert len(make().train()) == 3


def test_saving_names_the_base_and_a_merge_keeps_a_small_update(tmp_path):
    trainer = tiny_trainer(name := stored(tmp_path), learning_rate=1e-5, **NARROW)
    trainer.train()
    trainer.save(tmp_path / "adapter")
    trainer.save(tmp_path / "merged", merge=True)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == name
    load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    base, want = weights(load(name)), PeftModel.from_pretrained(load(name), tmp_path / "adapter").merge_and_unload()
    merged = weights(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"))
    assert (merged - weights(want)).norm() < 1e-2 * (merged - base).norm()


def sharded(name):
    return tiny_trainer(name, fsdp=True, objective=Objective(beta=0.1), **NARROW).train()


def test_a_bfloat16_base_can_be_sharded(tmp_path):
    (first, second), _ = on_ranks(2, sharded, stored(tmp_path))
    assert first["kl"] == 0 < second["kl"] and second[GAP] < 0.05


@pytest.mark.parametrize(
    ("model", "options", "frozen"),
    [
        (stored, {}, torch.bfloat16),
        (partial(stored, dtype=torch.float32), {}, torch.bfloat16),
        (lambda _: tiny_model().bfloat16(), {}, torch.bfloat16),
        (lambda _: tiny_model(), {}, torch.float32),  # its weights may exist nowhere else
        (stored, {"dtype": torch.float32}, torch.float32),
        (stored, {"bf16": False}, torch.float32),
        (stored, {"peft_config": None}, torch.float32),
        (stored, {"peft_config": LORA | {"init_lora_weights": "pissa"}}, torch.float32),
    ],
)
def test_the_default_on_a_gpu(tmp_path, monkeypatch, model, options, frozen):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device: (9, 0))
    options = {"peft_config": LORA} | options
    source, config = ModelSource(model(tmp_path), tiny_tokenizer(), options.pop("peft_config")), TrainConfig(**options)
    assert Placement.of(source, config, torch.device("cuda")).precision(source, config).frozen == frozen


@pytest.fixture
def coarse_matmul():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


class RoundedAsTf32(torch.overrides.TorchFunctionMode):
    """Rounds a linear layer's inputs at random, to TF32's 10 bits, for as long as torch is told that it may."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and torch.backends.mkldnn.matmul.fp32_precision in ("tf32", "bf16"):
            args = (args[0] * (1 + torch.randn_like(args[0]) * 2**-10), *args[1:])
        return function(*args, **kwargs or {})


def test_the_checks_pass_under_tf32_and_leave_it_on(coarse_matmul):
    with RoundedAsTf32():
        trainer = tiny_trainer(tiny_model("gemma2", num_hidden_layers=6))
    assert policy_of(trainer).speedups == (Speedup.ONEDNN, Speedup.JOINED)
    assert torch.get_float32_matmul_precision() == "medium"
    assert trainer.objective.sampler_correction_mode == "token_truncate"


def test_the_checks_pass_with_a_4_bit_base_that_computes_in_bfloat16(tmp_path, capsys):
    quantisation = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    name = stored(tmp_path, hidden_size=64, intermediate_size=64, head_dim=16)
    model = AutoModelForCausalLM.from_pretrained(name, quantization_config=quantisation, device_map="cpu")
    for trainer in (
        tiny_trainer(model, peft_config=LORA, progress=True),
        tiny_trainer(name, load_in_4bit=True, progress=True, **NARROW),
    ):
        assert isinstance(policy_of(trainer), TreePolicy) and trainer.train()[-1][GAP] < 0.05
        assert trainer.model.get_base_model().model.layers[0].mlp.up_proj.base_layer.compute_dtype == torch.bfloat16
    assert "running without" not in capsys.readouterr().err


def test_a_fault_smaller_than_bfloat16s_rounding_is_still_found():
    model = tiny_model().bfloat16()
    model.model.layers[0].mlp.register_forward_hook(lambda _mlp, _inputs, output: output + 2e-3 * output.cumsum(1))
    assert isinstance(choose_policy(model), PlainPolicy)
    assert isinstance(choose_policy(with_an_undeclared_recurrence().bfloat16()), PlainPolicy)


def test_the_checks_see_a_new_adapter_act_and_leave_it_at_zero(monkeypatch):
    model = get_peft_model(tiny_model(), LoraConfig(**LORA)).get_base_model()
    before = weights(model)
    monkeypatch.setattr(fused_linear, "merged_weight", lambda layer: layer.base_layer.weight)
    _, failures = with_speedups(choose_policy(model), [Speedup.ONEDNN], 512)
    assert "logits in decoding are off" in failures[Speedup.ONEDNN]
    model.model.layers[0].mlp.up_proj.lora_B.default.register_forward_hook(lambda _m, _i, output: output.cumsum(1))
    assert isinstance(choose_policy(model), PlainPolicy)
    assert torch.equal(weights(model), before)


def test_a_device_whose_bfloat16_is_broken_widens_the_base_unless_it_was_asked_for(tmp_path, monkeypatch, capsys):
    right = backbone.bfloat16_copy
    monkeypatch.setattr(backbone, "bfloat16_copy", lambda weight, bias: right(weight.roll(1), bias))
    with pytest.raises(GroupwiseError, match="dtype='bfloat16' cannot take effect"):
        tiny_trainer(**NARROW)
    monkeypatch.setattr(Placement, "precision", lambda *_, **__: Precision(True, torch.bfloat16))  # as on a GPU
    trainer = tiny_trainer(stored(tmp_path), peft_config=LORA, progress=True)
    assert trainer.train()[-1][GAP] < 1e-5 and "running without bf16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "mode"),
    [({}, None), ({"bf16": True}, "token_truncate"), ({"bf16": True, "sampler_correction": False}, None)],
)
def test_the_sampler_correction_is_on_where_the_two_sides_can_differ(options, mode):
    trainer = tiny_trainer(steps=1, **options)
    assert ("sampling/surviving_weight" in trainer.train()[0]) == bool(mode)
    trainer.objective = "gspo"
    assert trainer.objective.sampler_correction_mode == mode


OWN_CODE = """\
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    name, classes = stored(tmp_path), {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    file = tmp_path / "base/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"model_type": "own", "auto_map": classes}))
    (tmp_path / "base/own.py").write_text(OWN_CODE)
    with pytest.raises(GroupwiseError, match="Python code of its own.* set trust_remote_code"):
        tiny_trainer(name)
    trainer = tiny_trainer(name, trust_remote_code=True)
    assert type(trainer.model).__name__ == "OwnModel" and trainer.train()[-1]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float16"}, "Accepted: float32, bfloat16"),
        ({"dtype": "BF16", "bf16": False}, "Keep one"),
        ({"load_in_4bit": True}, "Give peft_config too"),
        ({"load_in_4bit": True, "model": tiny_model()}, "already loaded"),
        (NARROW | {"peft_config": LORA | {"init_lora_weights": "pissa"}}, "rewrites the base model"),
    ],
)
def test_a_precision_that_cannot_take_effect_is_refused(tmp_path, options, message):
    with pytest.raises(GroupwiseError, match=message):
        tiny_trainer(**{"model": stored(tmp_path)} | options)
