"""Adapts an OpenEnv server to the `reset`/`step` protocol of environments."""

import json
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from groupwise.checks import address, text
from groupwise.envs.environment import ProtocolError
from groupwise.errors import GroupwiseError, optional_package
from groupwise.redaction import Url

Fields = dict[str, Any]


@dataclass(frozen=True)
class OpenEnv:
    """An environment on the OpenEnv server at `url`. Pass it as `environment`; each episode gets its own session.

    Args:
        action: the action's field that takes the model's text, or a function from that text to the action's fields.
        observation: the field that the model is shown, or a function from the fields to text. By default, all fields
            but `metadata`, as JSON.
    """

    url: str
    _: KW_ONLY
    action: str | Callable[[str], Fields]
    observation: str | Callable[[Fields], str] | None = None

    def __post_init__(self) -> None:
        url = text("OpenEnv's url", self.url)
        url = address("OpenEnv's url", url if "://" in url else f"http://{url}", "https?|wss?")
        if url.query:
            raise GroupwiseError("OpenEnv's client cannot send a query. Remove all from the ? of its url.")
        object.__setattr__(self, "url", url)
        optional_package("openenv.core", "openenv")

    def __call__(self) -> "_Session":
        return _Session(self)


class _Session:
    """One episode's connection to the server."""

    def __init__(self, server: OpenEnv) -> None:
        self._server = server
        # This client runs none of the environment's own code here.
        client = optional_package("openenv.core", "openenv").GenericEnvClient
        self._client = client(base_url=Url(server.url).whole, message_timeout_s=None)  # episode_timeout is the limit

    async def reset(self, prompt: Any, **columns: Any) -> str:
        try:
            await self._client.connect()
            result = await self._client.reset(**columns)
        except Exception as error:  # not as the cause, since it quotes the whole URL
            raise GroupwiseError(
                f"The OpenEnv server at {self._server.url} did not start an episode: {error}. Check that it is "
                "running, and that its max_concurrent_envs is at least prompts_per_batch x group_size."
            ) from None
        return self._shown(result.observation)

    async def step(self, action: str) -> tuple[str, float | None, bool]:
        chosen = self._server.action
        fields = chosen(action) if callable(chosen) else {chosen: action}
        try:
            result = await self._client.step(fields)
        except ConnectionError as error:
            raise GroupwiseError(f"the connection to the server failed: {error}") from None
        except RuntimeError as error:
            if "VALIDATION_ERROR" in str(error):
                raise ValueError(f"the server refuses an action of {', '.join(fields)}; check `action`") from error
            raise
        return self._shown(result.observation), result.reward, result.done

    async def close(self) -> None:
        await self._client.close()

    def _shown(self, fields: Fields) -> str:
        chosen = self._server.observation
        if callable(chosen):
            return chosen(fields)
        if chosen is None:
            return json.dumps({name: value for name, value in fields.items() if name != "metadata"}, ensure_ascii=False)
        if chosen not in fields:
            raise ProtocolError(f"The server's observations have no field {chosen!r}. They have: {', '.join(fields)}.")
        return fields[chosen] if isinstance(fields[chosen], str) else json.dumps(fields[chosen], ensure_ascii=False)
