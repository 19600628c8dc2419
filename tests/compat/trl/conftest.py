import pytest

from tests.compat.trl.sides import chat_tokenizer
from tests.tiny import tiny_model, tiny_tokenizer


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.fixture(autouse=True)
def quick_starts(request, monkeypatch):
    """A full garbage collection on TRL's side, and the trials of our speed-ups, take longer than these runs do."""
    monkeypatch.setattr("accelerate.Accelerator.free_memory", lambda _: None)
    if "five_steps" not in request.node.name:
        monkeypatch.setattr("groupwise.trainer.models.available_speedups", lambda _: [])
        monkeypatch.setattr("groupwise.trainer.models.suits_the_cpu_kernels", lambda _: False)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder, since TRL loads its reference by the model's name."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    tiny_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def chatty(tmp_path_factory):
    """A model that reads bytes, under Qwen3's chat template."""
    folder, tokenizer = tmp_path_factory.mktemp("models") / "chatty", chat_tokenizer()
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    tiny_model(vocab_size=len(tokenizer), max_position_embeddings=2048, num_hidden_layers=1, **ids).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    return str(folder)
