"""What a release has stored must open in every later one. The files in formats/ are never written again."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from groupwise.training.checkpoint import Checkpoint
from groupwise.training.ranks import Ranks
from groupwise.training.resume_checks import optimizer_differences
from tests.runs import ADAPTIVE, logged, untimed
from tests.tiny import rows, tiny_trainer

STORED = Path(__file__).parent / "formats"


def format_1_trainer(folder, **options):
    """The stored run has stopped after the first of its batch's two steps."""
    model = AutoModelForCausalLM.from_pretrained(STORED / "model")
    settings = {"steps": 4, "num_iterations": 2, "sync_ref_model": True, "ref_model_sync_steps": 1, "adam_epsilon": 0.1}
    lora = {"r": 2, "target_modules": ["q_proj", "v_proj"]}
    return tiny_trainer(model, rows(3), objective=ADAPTIVE, peft_config=lora, output_dir=folder, **settings | options)


def test_format_1(tmp_path):
    folder = shutil.copytree(STORED / "1/run", tmp_path / "run")
    trainer, (want, _) = format_1_trainer(folder), logged(STORED / "1/after")
    assert untimed(trainer.history) == want[:1]
    for got, expected in zip(trainer.train(), want, strict=True):
        assert {name: got[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert logged(folder)[1].startswith(logged(STORED / "1/run")[1])
    trainer.save(tmp_path / "adapter")
    got, expected = (
        load_file(each / "adapter_model.safetensors") for each in (tmp_path / "adapter", STORED / "1/after")
    )
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-6)


def test_a_checkpoint_without_checksums_still_tells_its_optimizer_and_trained_weights(tmp_path):
    folder = shutil.copytree(STORED / "1/run", tmp_path / "run")
    checkpoint, trainer = Checkpoint(folder / "checkpoints/step-1", Ranks()), format_1_trainer(folder)
    other = format_1_trainer(tmp_path / "other", adam_epsilon=0.2)._loop.learner.optimizer
    assert list(optimizer_differences(checkpoint, checkpoint.read("run"), other)) == ["eps"]
    assert trainer._loop.snapshots.has_weights_of(checkpoint)
