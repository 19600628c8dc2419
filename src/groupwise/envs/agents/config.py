"""What all of an agent's episodes share: the endpoint, the model's chat format, and the run's limits."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from groupwise.data.chat.dialogue import ChatDialogue
from groupwise.data.prompts import PromptEncoder
from groupwise.engine.constraints.grammar import either, grammar_for
from groupwise.engine.constraints.guide import Guides, MakeGuide
from groupwise.engine.sampling_params import SamplingParams
from groupwise.envs.agents.agent import Agent
from groupwise.envs.agents.calls import ApiError, Call
from groupwise.envs.agents.endpoint import Endpoint
from groupwise.errors import quoted, warn

SOURCE = "The request"  # in errors


@dataclass(frozen=True)
class AgentConfig:
    agent: Agent
    encode: PromptEncoder
    dialogue: ChatDialogue
    guides: Guides
    most_episodes: int  # at a time
    longest_context: Callable[[SamplingParams], int | None]  # with which a branch may start, in tokens
    check_guided: Callable[[SamplingParams], None]  # raises if the engine cannot follow a grammar with these
    endpoint: Endpoint = field(default_factory=Endpoint)
    said: set[str] = field(default_factory=set)  # the kinds of warning that have been given

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the endpoint listening, and the agent ready."""
        with self.endpoint.in_use, self.agent.in_use():
            yield

    def is_first(self, kind: str) -> bool:
        """Returns True once for each kind of warning."""
        is_new = kind not in self.said
        self.said.add(kind)
        return is_new

    def refusal(self, limit: str, code: str, option: str) -> ApiError:
        """Returns the error for a call past one of the run's limits. An agent may swallow it, so it also warns."""
        if self.is_first(f"{code} {option}"):
            warn(f"{limit}, so a call of the agent's was refused. If it needs more, raise {option}.", on_any_rank=True)
        return ApiError(f"{limit}, and this call needs more. To allow it, raise {option}.", code)

    def check_settings(self, call: Call, settings: SamplingParams) -> None:
        """Warns of a call's settings that the run's own replace, and refuses those of the chat template."""
        ours = self.encode.chat_template_kwargs or {}
        if other := [name for name, value in call.template_kwargs.items() if name not in ours or ours[name] != value]:
            message = f"The run's chat_template_kwargs apply to every call. Set {quoted(other[0])} there too."
            raise ApiError(message, "unsupported_parameter", "chat_template_kwargs")
        for name, value in call.overruled.items():
            own: Any = getattr(settings, name) if name in SamplingParams.names() else ours.get(name)
            if value not in (own, {"effort": "none"}) and self.is_first(name):
                why = "the run's own settings" if own is None else f"the run's {name}={own}"
                warn(f"The agent asks for {name}={quoted(value)}, which has no effect: it samples with {why}.")

    def guide_for(
        self, call: Call, settings: SamplingParams, stop_ids: Collection[int], context: Sequence[int]
    ) -> MakeGuide | None:
        """Returns what holds a turn to a forced tool call, a response format and the thinking budget."""
        grammars = []
        if call.schema is not None and not call.forced:
            grammars.append(grammar_for({"json": call.schema}, {}, SOURCE) or "")
        if call.forced or (grammars and call.tools and call.most_calls != 0):
            names = call.forced or [tool["function"]["name"] for tool in call.tools]
            grammars.append(self.dialogue.with_tools(call.tools).call_grammar(names))
        if grammars:
            self.check_guided(settings)
        if make_guide := self.guides.following(either(grammars), settings, stop_ids, SOURCE):
            make_guide(context).allowed()  # so that a fault refuses the call, and does not end the run
        return make_guide

    def plain_tokens(self, prompt: str | list[int], most: int, *, is_first: bool) -> list[int] | None:
        """Returns the tokens of plain text, or None if there are far more than `most`. Token ids are only checked."""
        chat = self.encode.chat
        if isinstance(prompt, list):
            if not all(0 <= token < min(len(chat.tokenizer), self.guides.vocabulary) for token in prompt):
                raise ApiError("The prompt has an id that is no token of this model's.", "invalid_value", "prompt")
            return prompt
        if self.dialogue.is_far_longer(SOURCE, prompt, most):
            return None
        return self.encode.with_bos(SOURCE, prompt) if is_first else chat.encode(SOURCE, prompt)["input_ids"]

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.guides.text(token_ids)
