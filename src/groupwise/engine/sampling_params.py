"""The sampling settings. A checkpoint's own generation config is never read, apart from its stop token ids."""

from dataclasses import dataclass
from typing import Any

from groupwise.checks import Checked, each, flag, number, option, optional, text, whole
from groupwise.engine.constraints.grammar import checked_constraint
from groupwise.errors import GroupwiseError
from groupwise.types import Filters

_NO_FILTERS = Filters(0, 1, 0)


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Checked):
    """The settings for drawing tokens, and for ending a completion or a multi-turn episode."""

    max_new_tokens: int = option(256, whole(at_least=1))
    temperature: float = option(1.0, number(at_least=0))  # 0 is greedy
    top_k: int = option(0, whole(at_least=0))
    top_p: float = option(1.0, number(above=0, at_most=1))
    min_p: float = option(0.0, number(at_least=0, at_most=1))
    repetition_penalty: float = option(1.0, number(above=0))
    filter_correction: bool = option(True, flag)  # log-probs are normalised over the tokens that pass the filters
    constraint: dict[str, Any] | None = option(None, optional(checked_constraint))
    thinking_budget: int | None = option(None, optional(whole(at_least=0)))  # tokens of reasoning in a turn
    stop_token_ids: tuple[int, ...] = option((), each(whole(at_least=0)))
    stop_strings: tuple[str, ...] = option((), each(text))
    max_turns: int = option(8, whole(at_least=1))
    max_turn_tokens: int | None = option(None, optional(whole(at_least=1)))
    episode_timeout: float = option(
        300.0, number(above=0, at_most=1e6)
    )  # seconds that an episode may spend in tools, environment or agent

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.constraint and self.stop_strings:
            raise GroupwiseError("A stop string could end a completion before its constraint is met. Keep one of them.")
        limit = min(self.max_new_tokens, self.max_turn_tokens or self.max_new_tokens)
        if self.thinking_budget is not None and self.thinking_budget + 1 >= limit:
            raise GroupwiseError(
                f"thinking_budget={self.thinking_budget} leaves no room for an answer in {limit} tokens. Lower it, or "
                "raise max_new_tokens."
            )

    @property
    def filters(self) -> Filters:
        return Filters(self.top_k, self.top_p, self.min_p)

    @property
    def has_filters(self) -> bool:
        return self.temperature > 0 and self.filters != _NO_FILTERS

    @property
    def corrects_filters(self) -> bool:
        """Whether filters narrow the set that log-probs are normalised over. A greedy choice has no such set."""
        return self.filter_correction and self.has_filters

    @property
    def biasing(self) -> list[str]:
        """Returns, as "name=value", the settings by which tokens come from another distribution than the loss uses."""
        neutral = ({} if self.filter_correction else _NO_FILTERS._asdict()) | {"repetition_penalty": 1}
        return [f"{name}={getattr(self, name):g}" for name, off in neutral.items() if getattr(self, name) != off]
