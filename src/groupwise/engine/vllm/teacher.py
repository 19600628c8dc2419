"""A teacher on a vLLM server, which gives each token's log-prob and the likeliest tokens at its place."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from groupwise.calling import PROGRESS
from groupwise.engine.vllm.client import MAX_IN_FLIGHT, ServerError, VllmClient
from groupwise.errors import GroupwiseError, quoted
from groupwise.model.policy import Row, branches_of


class TeacherScores(NamedTuple):
    """A teacher's view of one row's scored tokens."""

    logps: Tensor  # (tokens,)
    top_ids: Tensor  # (tokens, k)
    top_logps: Tensor


class TeacherServer:
    """Scores rows on a server. It refuses one with another tokenizer, or with room for fewer than `longest` tokens."""

    def __init__(self, client: VllmClient, top_k: int, tokenizer: PreTrainedTokenizerBase, longest: int) -> None:
        self._client, self._top_k, self.name = client, top_k, str(client.url)
        ids = sorted(tokenizer.get_vocab().values())
        try:
            served = client.call("/v1/models")["data"][0]
            self.model, context = served["id"], served["max_model_len"]
            # In both orders, since one alone would not show where a token ends and the next begins.
            theirs = client.call("/detokenize", {"model": self.model, "tokens": ids + ids[::-1]})["prompt"]
        except (LookupError, TypeError) as error:
            raise GroupwiseError(f"{client} does not answer as vLLM does. Check the address.") from error
        if theirs != tokenizer.decode(ids + ids[::-1], skip_special_tokens=False):
            raise GroupwiseError(f"{client} has another tokenizer. Use a teacher with the policy's own.")
        if longest >= context:
            raise GroupwiseError(
                f"{client} reads {context:,} tokens, and a rollout may need {longest + 1:,}. Raise its "
                "--max-model-len, or set max_prompt_length and max_new_tokens to fit."
            )
        client.target = {"model": self.model}
        self._vocabulary = ids[-1] + 1
        self.scores([Row((ids[-1],), (ids[0],))])  # it may refuse so many log-probs

    def scores(self, rows: Sequence[Row]) -> list[TeacherScores]:
        if any(row.images for row in rows):
            raise GroupwiseError("Pictures are not sent to a teacher's server. Give the teacher as a model.")
        apart = iter(self._of_sequences(branches_of(rows)))
        by_row = ([next(apart) for _ in row.branches] for row in rows)
        return [TeacherScores(*map(torch.cat, zip(*parts, strict=True))) for parts in by_row]

    def _of_sequences(self, rows: Sequence[Row]) -> list[TeacherScores]:
        scores: list[TeacherScores] = []
        for start in range(0, len(rows), MAX_IN_FLIGHT):
            part, replies = rows[start : start + MAX_IN_FLIGHT], list[Future]()
            try:
                replies += (self._client.complete(self._body(row))[0] for row in part)
                scores += (self._read(row, replies.pop(0).result()) for row in part)
            finally:
                for reply in replies:
                    reply.cancel()
        return scores

    def _body(self, row: Row) -> dict[str, Any]:
        prompt = [*row.prompt, *row.completion][: row.scored[-1] + 1]
        return {"prompt": prompt, "max_tokens": 1, "temperature": 0, "prompt_logprobs": self._top_k}

    def _read(self, row: Row, reply: Any) -> TeacherScores:
        """Reads the top k at each place, and the row's own token, which is listed beside them if it is not one."""
        PROGRESS.tick()
        try:
            places = [reply["choices"][0]["prompt_logprobs"][place] for place in row.scored]
            own = [each[str(token)]["logprob"] for each, token in zip(places, row.targets, strict=True)]
            ranked = [sorted((-about["logprob"], int(token)) for token, about in each.items()) for each in places]
            top = torch.tensor([each[: self._top_k] for each in ranked], dtype=torch.float64)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise ServerError(f"{self._client} returned no log-probs of a prompt: {quoted(reply)}.") from error
        ids, logps = top[..., 1].long(), -top[..., 0]
        if (logps.logsumexp(1) > 0.01).any():
            raise ServerError(f"{self._client} returns logits. Start it with --logprobs-mode raw_logprobs.")
        if (ids >= self._vocabulary).any():
            raise ServerError(f"{self._client} ranks ids without a token among its likeliest. Lower teacher_top_k.")
        return TeacherScores(torch.tensor(own, dtype=torch.float64), ids, logps)
