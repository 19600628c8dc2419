"""Converts a TorchRL batch and the actor's log-probs to aligned (rows, tokens) tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from groupwise.errors import GroupwiseError

_PROMPT = ("tokens", "prompt")
_ATTENDED, _ASSISTANT = ("masks", "all_attention_mask"), ("masks", "all_assistant_mask")


class ScoredBatch:
    """A TorchRL batch after the actor's forward pass. `mask` holds the tokens that the masking strategy trains on."""

    def __init__(self, tensordict: Any, actor: Any, tokens_key: Any, strategy: str) -> None:
        rows = tensordict if tensordict.ndim == 1 else tensordict.reshape(-1)
        self._rows = rows.copy().to_lazystack(0)  # only a lazy stack holds ragged rows
        self._attended = self._padded(_ATTENDED).bool() if self.has(_ATTENDED) else None
        # Without the prompt's tokens, TorchRL's sft falls back on the assistant's turns.
        by_turns = strategy == "rlhf" or (strategy == "sft" and not self.has(_PROMPT))
        self.distribution = self._distribution(actor, strategy, by_turns)
        self.mask = self.distribution.mask.bool()
        self.logps = self.distribution.log_prob(self.per_token(tokens_key))
        if strategy == "generic":
            self.mask = self.mask & (self.mask.cumsum(1) > 1)  # nothing predicts a row's first token
        elif not by_turns:
            self.mask = self.mask & self._in_response(tokens_key)

    def has(self, key: Any) -> bool:
        return self._rows.get(key, None, as_list=True) is not None

    def per_token(self, key: Any, padding_side: str = "left", padding_value: float = 0) -> Tensor:
        return self._lined_up(key, self._padded(key, padding_side, padding_value))

    def per_row_or_token(self, key: Any) -> Tensor:
        """Returns an entry of the batch as (rows,) if it has one value per row, and else as (rows, tokens)."""
        values = self._padded(key)
        return values.flatten() if values.shape[1] == 1 else self._lined_up(key, values)

    def _listed(self, key: Any) -> list[Tensor]:
        if not self.has(key):
            raise GroupwiseError(f"The batch has no {key!r}. Add it, or name its place with set_keys.")
        return [row.reshape(-1) for row in self._rows.get(key, as_list=True)]

    def _padded(self, key: Any, padding_side: str = "left", padding_value: float = 0) -> Tensor:
        return pad_sequence(self._listed(key), batch_first=True, padding_value=padding_value, padding_side=padding_side)

    def _distribution(self, actor: Any, strategy: str, by_turns: bool) -> Any:
        if not hasattr(actor, "_get_generic_dist"):  # not one of TorchRL's wrappers, so it brings its own mask
            return actor.get_dist(self._rows, logits_key="logits")
        if not by_turns:
            if actor.input_mode != "tokens" and self._attended is not None and not self._attended[:, -1].all():
                raise GroupwiseError(
                    f"The batch's tokens are padded on the right, and the actor pads its {actor.input_mode} on the "
                    "left. Use an actor with input_mode='tokens', or collect with pad_output=False."
                )
            return actor._get_generic_dist(self._rows)
        if actor.input_mode != "history" and not self.has(_ASSISTANT):
            prompt = f"{_PROMPT}, which the actor's own output lacks, or " * (strategy == "sft")
            raise GroupwiseError(
                f"masking_strategy={strategy!r} cannot tell which tokens are the assistant's. Add {prompt}{_ASSISTANT} "
                "to the batch, or use an actor with input_mode='history'."
            )
        return actor._get_rlhf_dist(self._rows)  # which replaces the batch's tokens by those that it scored

    def _in_response(self, tokens_key: Any) -> Tensor:
        """Returns a mask of the response's tokens.

        It counts from each row's end, since ragged prompts and ragged rows are padded to different widths.
        """
        pairs = zip(self._listed(tokens_key), self._listed(_PROMPT), strict=True)
        lengths = torch.tensor([len(row) - len(prompt) for row, prompt in pairs])
        return (torch.arange(self.mask.shape[1], 0, -1) <= lengths[:, None]).to(self.mask.device)

    def _lined_up(self, key: Any, values: Tensor) -> Tensor:
        """Aligns `values` with the actor's tokens. An actor that renders histories drops a larger batch's padding."""
        attended, width = self._attended, self.mask.shape[1]
        if attended is not None and values.shape == attended.shape and not attended[:, :-width].any():
            values = values[:, -width:]
        if values.shape != self.mask.shape:
            raise GroupwiseError(
                f"{key!r} has shape {tuple(values.shape)}, and the actor scored {tuple(self.mask.shape)} tokens. It "
                "must cover prompt and response: store what an actor with generate=False gives for the same input."
            )
        return values
