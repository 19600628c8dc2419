"""Tiny random models of real architectures, a real tokenizer of 48 tokens, and helpers around them."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, processors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from groupwise import TrainConfig, Trainer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIALS = ["<unk>", "<s>", "</s>", "<end>", "<answer>", "</answer>"]
VOCABULARY = [*SPECIALS, *string.ascii_lowercase, *string.digits, *" \n.:?", "ab"]
ID = {token: number for number, token in enumerate(VOCABULARY)}
BOS, EOS, END = ID["<s>"], ID["</s>"], ID["<end>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ opening }}{% endif %}"
)

_COMMON = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
    "initializer_range": 0.2,  # large enough for attention and positions to matter
}
_MODERN = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 512}
_DELTA_NET = _MODERN | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_EXPERTS |= {"shared_expert_intermediate_size": 16}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 4, "mamba_chunk_size": 32}
HYBRIDS = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _EXPERTS,
    "qwen3_next": _DELTA_NET | _EXPERTS,
    "lfm2": _MODERN | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "granitemoehybrid": _MODERN
    | _MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 16},
    "nemotron_h": _MODERN
    | {"hybrid_override_pattern": "M*-ME", "chunk_size": 32, "ssm_state_size": 4}
    | {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "n_routed_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16},
    "falcon_h1": _MODERN | _MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
}
ON_THE_TREE = {
    "llama": _MODERN,
    "qwen3": _MODERN | {"tie_word_embeddings": True},
    "gpt2": {"n_positions": 512},
    "mistral": _MODERN | {"sliding_window": 5},
    "gemma2": _MODERN | {"sliding_window": 5, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "granite": _MODERN | {"logits_scaling": 3.0},
    "phi": _MODERN | {"num_key_value_heads": 4},
    "gpt_oss": _MODERN | {"sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": _DELTA_NET,
}
ON_THE_FALLBACK = {
    "bloom": {},
    "mamba": {"state_size": 4},
}
ARCHITECTURES = ON_THE_TREE | ON_THE_FALLBACK
# They add nothing that a speed-up or the sampler's options could meet, so only test_architectures.py runs them.
FURTHER = {
    "qwen2": _MODERN,
    "gemma3_text": _MODERN
    | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 2.0},
    "gemma4_text": _MODERN
    | {"sliding_window": 5, "global_head_dim": 16, "vocab_size_per_layer_input": 48, "hidden_size_per_layer_input": 8},
    "phi3": _MODERN,
    "olmo2": _MODERN,
    "cohere": _MODERN | {"logit_scale": 0.5},
    "mixtral": _MODERN | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _MODERN | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
FURTHER |= {kind: settings for kind, settings in HYBRIDS.items() if kind not in ARCHITECTURES}


def tiny_model(kind="llama", seed=0, **changes):
    """With eager attention, so that its own forward pass is as plain as can be."""
    settings = _COMMON | (ARCHITECTURES | FURTHER).get(kind, _MODERN) | changes
    if "hybrid_override_pattern" in settings:  # which sets the number of layers
        del settings["num_hidden_layers"]
    config = AutoConfig.for_model(kind, **settings)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        for name, parameter in model.named_parameters():
            if name.endswith(("A_log", "dt_bias")):  # as initialised, a state fades too fast for its loss to show
                torch.nn.init.normal_(parameter, -3 if name.endswith("A_log") else 0, 0.5)
        return model


def tiny_tokenizer(adds="<s> $A", chat_template=TEMPLATE):
    """Its pad token is its EOS."""
    backend = Tokenizer(models.BPE(ID, [("a", "b")], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing(adds, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=SPECIALS[3:],
        chat_template=chat_template,
    )


def guided_tokenizer():
    """Has two more tokens, the tags of reasoning, and a decoder that llguidance can read."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.backend_tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def rows(count=8):
    return [{"prompt": f"say {'x' * (number % 4)}{number}:", "number": number} for number in range(count)]


def vowels(completion):
    return sum(map(completion.count, "aeiou")) + len(completion) / 100


class Echo:
    """An environment whose replies and number of turns depend on what is said."""

    turns = 0

    def reset(self, seed):
        return f"say {seed % 10}"

    def step(self, action):
        self.turns += 1
        return f"heard {'x' * 3 * len(action)}"[:20], vowels(action), self.turns == 3 or "c" in action


def tiny_trainer(model=None, data=None, rewards=vowels, objective="grpo", callbacks=(), **config):
    named = ("environment", "agent", "peft_config", "ref_model", "teacher", "optimizer", "evaluate")
    arguments = {name: config.pop(name) for name in named if name in config}
    tokenizer = config.pop("tokenizer", None) or tiny_tokenizer()
    defaults = {
        "steps": 2,
        "prompts_per_batch": 2,
        "group_size": 4,
        "max_new_tokens": 9,
        "learning_rate": 1e-2,
        "stop_token_ids": [ID[digit] for digit in string.digits[:6]],  # so that lengths differ
        "progress": False,
        "device": "cpu",
    }
    return Trainer(
        tiny_model() if model is None else model,
        rows() if data is None else data,
        rewards,
        objective=objective,
        tokenizer=tokenizer,
        config=TrainConfig(**defaults | config),
        callbacks=callbacks,
        **arguments,
    )


def answers(trainer, data, samples, **sampling):
    groups = trainer.sample(data, group_size=samples, **sampling)
    return groups, trainer.score(groups)


def alone(model, prompt, completion, temperature=1.0):
    """The plain twin of every scoring path: one row, the model's own forward pass, all the logits."""
    logits = model(torch.tensor([[*prompt, *completion]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    logps = (logits / temperature).log_softmax(-1)
    return logps[range(len(completion)), completion], -(logps.exp() * logps).sum(-1)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def take_gradients(model):
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    model.zero_grad()
    return gradients


def assert_same_gradients(got, want, tolerance=1e-3):
    """Each parameter's, relative to its norm. One that is 0 but for rounding is held to the scale of the rest."""
    floor = 1e-4 * max(gradient.norm() for gradient in want.values())
    assert floor > 0
    for name, gradient in want.items():
        assert (got[name] - gradient).norm() <= tolerance * max(gradient.norm(), floor * 10), name


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result
