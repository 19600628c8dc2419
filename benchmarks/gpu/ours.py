"""groupwise with its defaults in bfloat16, and the least work that its step needs."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from transformers import PreTrainedTokenizerFast

import groupwise as gw
from benchmarks.gpu.cases import WORDS, Case, Step
from benchmarks.workloads import hashed
from groupwise.engine.request import Request, StopRule
from groupwise.engine.sampling_params import SamplingParams
from groupwise.engine.scheduler import TreeEngine


def run(case: Case, device: torch.device, steps: int) -> list[Step]:
    words = Tokenizer(models.WordLevel({str(word): word for word in range(WORDS)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer, complete = PreTrainedTokenizerFast(tokenizer_object=words), TreeEngine.__call__

    def with_forced_lengths(
        engine: TreeEngine, groups: Sequence[list[Request]], settings: SamplingParams, *more: Any
    ) -> None:
        for request, length in zip((request for group in groups for request in group), case.lengths(), strict=True):
            request.stop = StopRule(replace(settings, max_new_tokens=length), set(), tokenizer)
        complete(engine, groups, settings, *more)

    sizes = {"prompts_per_batch": case.prompts, "group_size": case.group_size, "max_new_tokens": case.longest}
    trainer = gw.Trainer(
        case.model(device, torch.float32),
        iter([{"prompt": " ".join(map(str, token_ids))} for token_ids in case.prompt_ids()] * steps),
        hashed,
        tokenizer=tokenizer,
        objective=gw.Objective.preset("dapo", mask_truncated_completions=False),
        config=gw.TrainConfig(device=str(device), bf16=True, **sizes),
    )
    with patch.object(TreeEngine, "__call__", with_forced_lengths), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The data ran out")
        history = trainer.train()
    rows = case.prompts * case.group_size
    return [Step(s["time/sampling"], s["time/update"], round(s["completions/mean_length"] * rows)) for s in history]


def least_work(case: Case) -> tuple[float, float]:
    """Operations in the update's products with weights, and bytes of weights and cache that decoding must read."""
    model, lengths = replace(case, lora=False).model(torch.device("meta"), torch.bfloat16), case.lengths()
    layers = sum(module.weight.numel() for module in model.base_model.modules() if isinstance(module, nn.Linear))
    head, config = model.get_output_embeddings().weight.numel(), model.config
    computed = case.prompts * case.prompt_tokens + sum(lengths) - len(lengths)
    operations = (4 if case.lora else 6) * (layers * computed + head * sum(lengths))

    a_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    groups = [lengths[start : start + case.group_size] for start in range(0, len(lengths), case.group_size)]
    cached = sum(case.prompt_tokens * (max(group) - 1) for group in groups) + sum(n * (n - 1) / 2 for n in lengths)
    return operations, 2 * ((layers + head) * (max(lengths) - 1) + a_token * cached)
