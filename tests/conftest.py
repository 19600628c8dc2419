import signal

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from groupwise.engine.speedups import with_speedups
from groupwise.engine.startup_check import choose_policy
from groupwise.objective.estimators import ESTIMATORS
from groupwise.objective.surrogates import SURROGATES
from tests import shared_trials  # noqa: F401
from tests.tiny import SMOLLM


def pytest_collection_finish():
    import tests.frozen_heap  # noqa: F401


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_as_in_a_terminal():
    """A script's background jobs ignore SIGINT, and so would every process that the tests start."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def bfloat16_as_on_a_gpu(monkeypatch):
    """Tests with `bf16` stand in for a GPU's, so they use autocast whatever the processor."""
    monkeypatch.setattr("groupwise.model.kernels.cpu.library.has_bfloat16", lambda: False)


@pytest.fixture
def own_trials(monkeypatch):
    monkeypatch.setattr("groupwise.trainer.models.choose_policy", choose_policy)
    monkeypatch.setattr("groupwise.trainer.models.with_speedups", with_speedups)


@pytest.fixture
def own_registries():
    """Forgets what a test registers."""
    before = [(registry, dict(registry)) for registry in (SURROGATES, ESTIMATORS)]
    yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)


@pytest.fixture(scope="session")
def smollm():
    """The model and its tokenizer. Tests must not change its weights."""
    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32), AutoTokenizer.from_pretrained(SMOLLM)
