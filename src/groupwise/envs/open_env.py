"""Adapts an OpenEnv server to the `reset`/`step` protocol of environments."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from groupwise.checks import address, text
from groupwise.envs.environment import ProtocolError
from groupwise.envs.json_values import as_json
from groupwise.errors import GroupwiseError, optional_package, warn
from groupwise.redaction import Url, keep_secret

Fields = dict[str, Any]


@dataclass(frozen=True)
class OpenEnv:
    """An environment on the OpenEnv server at `url`. Pass it as `environment`; each episode gets its own session.

    Args:
        action: the action's field that takes the model's text, or a function from that text to the action's fields.
        observation: the field that the model is shown, or a function from the fields to text. By default, all fields
            but `metadata`, as JSON.
        headers: HTTP headers to open each connection with. Their values are treated as secrets.
        headers_env: more headers, each with the name of the environment variable that holds its value.
    """

    url: str
    _: KW_ONLY
    action: str | Callable[[str], Fields]
    observation: str | Callable[[Fields], str] | None = None
    headers: Mapping[str, str] | None = field(default=None, repr=False, hash=False)
    headers_env: Mapping[str, str] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        url = text("OpenEnv's url", self.url)
        url = address("OpenEnv's url", url if "://" in url else f"http://{url}", "https?|wss?")
        if url.query:
            raise GroupwiseError("OpenEnv's client cannot send a query. Remove all from the ? of its url.")
        object.__setattr__(self, "url", url)
        for option in ("headers", "headers_env"):
            object.__setattr__(self, option, _by_header(option, getattr(self, option)))
        _headers_of(self)
        optional_package("openenv.core", "openenv")

    def __call__(self) -> "_Session":
        return _Session(self)


def _by_header(option: str, given: Any) -> dict[str, str]:
    """Checks a mapping from headers' names to text. The error quotes none of it, since it may hold a key."""
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and re.fullmatch(r"[\w.-]+", name, re.ASCII) and isinstance(value, str)
        for name, value in given.items()
    ):
        raise GroupwiseError(f"OpenEnv's {option} must map the names of headers, such as Authorization, to text.")
    return dict(given)


def _headers_of(server: OpenEnv) -> dict[str, str]:
    """Returns all the headers to send, and has their values hidden in errors and warnings."""
    headers = list((server.headers or {}).items())
    for name, variable in (server.headers_env or {}).items():
        if not os.environ.get(variable, "").strip():
            raise GroupwiseError(
                f"OpenEnv's headers_env must give {name} the name of an environment variable that is set, not a key."
            )
        headers.append((name, os.environ[variable]))
    names = [name.lower() for name in (*Url(server.url).headers, *(name for name, _ in headers))]
    for name, value in headers:
        keep_secret(value.strip(), *value.split())  # a server may quote the key without its "Bearer"
        if names.count(name.lower()) > 1:
            raise GroupwiseError(f"OpenEnv gets {name} from two of headers, headers_env and the url's login. Keep one.")
        if not re.fullmatch(r"[ -~]*", value.strip()):
            raise GroupwiseError(f"The value of OpenEnv's header {name} must be one line of ASCII.")
    return {name: value.strip() for name, value in headers}


def _sendable(columns: Fields) -> Fields:
    """Converts a row's columns to JSON. One that has no such form is left out, since it may be meant for a reward."""
    fields = {}
    for name, value in columns.items():
        try:
            fields[name] = as_json(value)
        except (TypeError, RecursionError) as error:
            warn(f"The column {name!r} is not sent to the OpenEnv server: {error}. To send it, store it as text.")
    return fields


class _Session:
    """One episode's connection to the server."""

    def __init__(self, server: OpenEnv) -> None:
        self._server = server
        # This client runs none of the environment's own code here.
        client = optional_package("openenv.core", "openenv").GenericEnvClient
        options = {"headers": headers} if (headers := _headers_of(server)) else {}  # older clients take none
        # episode_timeout is the limit.
        self._client = client(base_url=Url(server.url).whole, message_timeout_s=None, **options)

    async def reset(self, prompt: Any, **columns: Any) -> str:
        fields = _sendable(columns)
        try:
            await self._client.connect()
            result = await self._client.reset(**fields)
        except Exception as error:  # not as the cause, since it quotes the whole URL
            raise GroupwiseError(
                f"The OpenEnv server at {self._server.url} did not start an episode: {error}. Check that it is "
                "running, that it has any headers that it asks for, and that its max_concurrent_envs is at least "
                "prompts_per_batch x group_size."
            ) from None
        return self._shown(result.observation)

    async def step(self, action: str) -> tuple[str, float | None, bool]:
        chosen = self._server.action
        fields = chosen(action) if callable(chosen) else {chosen: action}
        try:
            result = await self._client.step(as_json(fields))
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
