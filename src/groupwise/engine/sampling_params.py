"""The sampling settings. A checkpoint's own generation config is never read, apart from its stop token ids."""

from dataclasses import dataclass

from groupwise.checks import Checked, each, number, option, optional, text, whole


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Checked):
    """The settings for drawing tokens, and for ending a completion or a multi-turn episode."""

    max_new_tokens: int = option(256, whole(at_least=1))
    temperature: float = option(1.0, number(at_least=0))  # 0 is greedy
    top_k: int = option(0, whole(at_least=0))
    top_p: float = option(1.0, number(above=0, at_most=1))
    min_p: float = option(0.0, number(at_least=0, at_most=1))
    repetition_penalty: float = option(1.0, number(above=0))
    stop_token_ids: tuple[int, ...] = option((), each(whole(at_least=0)))
    stop_strings: tuple[str, ...] = option((), each(text))
    max_turns: int = option(8, whole(at_least=1))
    max_turn_tokens: int | None = option(None, optional(whole(at_least=1)))
    episode_timeout: float = option(
        300.0, number(above=0, at_most=1e6)
    )  # seconds that an episode may spend in tools and environment

    @property
    def active_filters(self) -> list[str]:
        """Returns, as "name=value", the settings that make the sampling distribution differ from the policy's."""
        neutral = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
        return [f"{name}={getattr(self, name):g}" for name, off in neutral.items() if getattr(self, name) != off]
