"""AdamW with its schedule, gradient clipping, and the guard that keeps a non-finite gradient from the weights."""

from typing import Any

import torch
from torch import nn
from transformers import get_scheduler

from groupwise.errors import GroupwiseError, warn
from groupwise.training.config import TrainConfig


class Optimizer:
    def __init__(self, model: nn.Module, config: TrainConfig) -> None:
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._max_norm = config.max_grad_norm
        matrices, others = ([p for p in self._parameters if (p.ndim > 1) == matrix] for matrix in (True, False))
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
        self._adamw = torch.optim.AdamW(
            groups,  # norms and biases do not decay
            lr=config.learning_rate,
            betas=(config.adam_beta1, config.adam_beta2),
            eps=config.adam_epsilon,
            weight_decay=config.weight_decay,
            fused=True,
        )
        name = "constant_with_warmup" if config.lr_scheduler_type == "constant" else config.lr_scheduler_type
        self._schedule = get_scheduler(name, self._adamw, config.warmup_steps, config.steps)

    def zero_gradients(self) -> None:
        """Zeros, and not None: AdamW passes over a missing gradient, but momentum must act when rows are skipped.

        Made together and before any activation, they also do not break up the heap.
        """
        self._adamw.zero_grad()
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter)

    def step(self) -> dict[str, float]:
        norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        metrics = {"grad_norm": norm.item(), "learning_rate": self._schedule.get_last_lr()[0]}
        if norm.isfinite():
            if self._max_norm and norm > self._max_norm:
                nn.utils.clip_grads_with_norm_(self._parameters, self._max_norm, norm)
        else:
            warn("A step's gradient was not finite, so the weights were left alone. grad_norm shows which.")
            self._adamw.zero_grad()
        try:
            self._adamw.step()
        except torch.OutOfMemoryError as error:
            raise GroupwiseError(
                "The weights, their gradients and AdamW's state do not fit the device, whatever the token budget. "
                "Use a smaller model, or freeze some of its parameters."
            ) from error
        self._schedule.step()
        self._adamw.zero_grad()  # the sampler takes their memory
        return metrics
