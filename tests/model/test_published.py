"""Runs on text alone with vision-language models, from the files and weight names that they are published with."""

import json
import re
import sys
from contextlib import closing

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from groupwise import GroupwiseError, GroupwiseWarning, TrainConfig, Trainer
from groupwise.checkpoint.export import export
from groupwise.checkpoint.stored import StoredCheckpoint
from groupwise.model.loading import ModelSource
from groupwise.runtime.distributed import Ranks
from tests.published import PUBLISHED, UNUSED, published
from tests.servers import stand_in_program
from tests.tiers import cases
from tests.tiny import rows, vowels
from tests.vllm_stand_in import StandIn

pytestmark = pytest.mark.filterwarnings("ignore")

GAP = "sampling/sampling_logp_difference/max"
ADAPTERS = {"all": {"r": 2, "target_modules": "all-linear"}, "some": {"r": 2, "target_modules": ["q_proj", "v_proj"]}}
TOKENS = torch.arange(6, 20)[None]


def trainer_on(folder, adapter=None, data=None, **options):
    sizes = {"steps": 2, "prompts_per_batch": 1, "group_size": 4, "max_new_tokens": 3, "learning_rate": 1e-2}
    config = TrainConfig(**sizes | options, progress=False)
    return Trainer(
        str(folder), data or rows(), vowels, objective="grpo", peft_config=ADAPTERS.get(adapter), config=config
    )


def reloaded(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def assert_published_layout(folder, weights):
    saved = {name: each.shape for name, each in load_file(folder / "model.safetensors").items()}
    assert saved == {name: each.shape for name, each in weights.items() if not re.match(UNUSED, name)}


def assert_same_logits(model, trainer):
    torch.testing.assert_close(model(TOKENS).logits, trainer.model(TOKENS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", cases(list(PUBLISHED), ["qwen3_vl_moe"]))
def test_a_full_fine_tune_is_served_saved_and_exported(tmp_path, kind):
    weights = published(start := tmp_path / "start", kind)
    with closing(StandIn(start, max_lora_rank=0)) as server:
        trainer = trainer_on(start, vllm_server_base_url=server.url, output_dir=tmp_path / "run")
        assert all(step[GAP] < 1e-3 and step["grad_norm"] > 0 for step in trainer.train())
    trainer.save(tmp_path / "saved")
    export(
        StoredCheckpoint.find(tmp_path / "run", None, Ranks()),
        tmp_path / "out",
        merge=False,
        model=None,
        tokenizer=None,
    )
    for folder in (tmp_path / "saved", tmp_path / "out"):
        assert_published_layout(folder, weights)
        assert_same_logits(reloaded(folder), trainer)
        assert ModelSource(str(folder)).processor is not None
        is_nested = "video_processor" in json.loads((folder / "processor_config.json").read_text())  # with torchvision
        assert (is_nested or (folder / "video_preprocessor_config.json").exists()) == (kind != "gemma3")


@pytest.mark.parametrize(
    "case",
    cases([(kind, adapter) for kind in PUBLISHED for adapter in ADAPTERS], [("gemma4", "some"), ("qwen3_vl", "all")]),
    ids="-".join,
)
def test_an_adapter_is_served_alone_saved_and_merged(tmp_path, case):
    weights = published(start := tmp_path / "start", case[0])
    with closing(StandIn(start)) as server:
        trainer = trainer_on(start, case[1], vllm_server_base_url=server.url, output_dir=tmp_path / "run")
        assert all(step[GAP] < 1e-3 and step["grad_norm"] > 0 for step in trainer.train())
    assert "/collective_rpc" not in dict(server.requests)
    trainer.save(tmp_path / "adapter")
    assert not (tmp_path / "adapter/adapter_base").exists()
    assert_same_logits(PeftModel.from_pretrained(reloaded(start), tmp_path / "adapter"), trainer)
    export(
        StoredCheckpoint.find(tmp_path / "run", None, Ranks()), tmp_path / "out", merge=True, model=None, tokenizer=None
    )
    assert_published_layout(tmp_path / "out", weights)
    assert_same_logits(reloaded(tmp_path / "out"), trainer)


@pytest.mark.slow
@pytest.mark.parametrize("kind", PUBLISHED)
def test_both_samplers_work_without_the_processors_files(tmp_path, kind):
    published(start := tmp_path / "start", kind, with_processor=False)
    with pytest.warns(GroupwiseWarning, match="can be trained on text only"):
        assert trainer_on(start).train()[-1]["grad_norm"] > 0
    with stand_in_program(tmp_path) as (program, started):
        assert trainer_on(start, "all", engine="vllm", vllm_path=program).train()[-1][GAP] < 1e-3
    assert {"--language-model-only", "--enable-lora", str(start)} <= set(started[0].words)


def test_the_package_that_a_processor_lacks_is_named(tmp_path, monkeypatch):
    def as_transformers_5_17(*_, **__):
        cause = ModuleNotFoundError("No module named 'torchvision'")
        raise ModuleNotFoundError("Could not import module 'Gemma4Processor'.") from cause

    published(start := tmp_path / "start", "gemma3")
    monkeypatch.setattr("groupwise.model.loading.load_processor", as_transformers_5_17)
    with pytest.warns(GroupwiseWarning, match="trained on text only.*No module named 'torchvision'"):
        assert ModelSource(str(start)).processor is None


def test_without_pillow_text_trains_and_the_processors_files_are_kept(tmp_path, monkeypatch):
    published(start := tmp_path / "start", "qwen3_vl")
    chats = [{"prompt": [{"role": "user", "content": "say"}]}]
    want = trainer_on(start, data=chats).sample()[0].prompt.token_ids
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "PIL", None)
        with pytest.warns(GroupwiseWarning, match=r"trained on text only.*\[vision\]"):
            trainer = trainer_on(start, data=chats)
        assert trainer.sample()[0].prompt.token_ids == want
        trainer.save(tmp_path / "saved")
        with pytest.raises(GroupwiseError, match="has a picture"):
            trainer_on(start, data=[{"prompt": "say", "image": "dots.png"}])
        with pytest.raises(GroupwiseError, match="processor_kwargs needs the processor"):
            trainer_on(start, processor_kwargs={"do_resize": False})
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        assert json.loads((tmp_path / "saved" / name).read_text()) == json.loads((start / name).read_text())
    assert ModelSource(str(tmp_path / "saved")).processor.chat_template
