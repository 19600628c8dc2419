"""TRL's tools and environments, as episodes of groupwise's sampler."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from groupwise.calling import name_of, own_copy
from groupwise.compat.trl.rows import Encoder
from groupwise.data.chat.dialogue import ChatDialogue
from groupwise.data.prompts import PromptEncoder
from groupwise.engine.request import Request
from groupwise.envs.episode import EpisodeConfig, EpisodeRunner, Reply
from groupwise.envs.tools import Toolbox, outcomes_of
from groupwise.errors import GroupwiseError
from groupwise.event_loop import Worker
from groupwise.redaction import redacted
from groupwise.types import Message, Prompt, Rollout

_NOT_TOOLS = ("reset", "get_reward")


class Environments:
    """Pools of environment instances. They are kept from batch to batch, and within one each rollout has its own."""

    def __init__(self, factory: Any, tools: Sequence[Callable[..., Any]]) -> None:
        self.given = factory is not None
        self.factories = dict(factory) if isinstance(factory, Mapping) else {None: factory or _Nothing}
        if not self.factories or not all(map(callable, self.factories.values())):
            raise GroupwiseError("environment_factory must be a class or a function, or a dict of them by name.")
        self._tools, self._pools = list(tools), {name: [make()] for name, make in self.factories.items()}
        self._taken: Counter[str | None] = Counter()
        self.in_use: list[Any] = []
        samples = {name: pool[0] for name, pool in self._pools.items()}
        for sample in samples.values():
            if not callable(getattr(sample, "reset", None)):
                raise GroupwiseError(f"An environment needs a reset method, and {type(sample).__name__} has none.")
        self.toolboxes = {name: Toolbox(self.tools_of(sample)) for name, sample in samples.items()}
        self.all_tools = list(dict.fromkeys(tool for sample in samples.values() for tool in self.tools_of(sample)))
        self.rewarding = list({type(each): None for each in samples.values() if hasattr(each, "get_reward")})
        self.samples = list(samples.values()) if self.given else []
        self.episodic = self.given or bool(self._tools)

    def tools_of(self, instance: Any) -> list[Callable[..., Any]]:
        methods = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]
        return self._tools + [getattr(instance, name) for name in methods if name[0] != "_" and name not in _NOT_TOOLS]

    def free_all(self) -> None:
        self._taken.clear()
        self.in_use = []

    def take(self, name: str | None) -> Any:
        pool = self._pools[name]
        if self._taken[name] == len(pool):
            pool.append(self.factories[name]())
        self.in_use.append(pool[self._taken[name]])
        self._taken[name] += 1
        return self.in_use[-1]


class _Nothing:
    """The environment of a run that has only tools."""

    def reset(self, /, **_: Any) -> None: ...


@dataclass(frozen=True)
class EpisodeSetup:
    """What all of a run's episodes share."""

    environments: Environments
    encode: Encoder
    dialogues: Mapping[str | None, ChatDialogue]
    rounds: int | None  # of tool calls

    @classmethod
    def of(cls, environments: Environments, base: PromptEncoder, rounds: int | None, *, unread: bool) -> "EpisodeSetup":
        base = replace(base, use_chat_template=environments.episodic, reads_tools=False)
        encoders = {name: replace(base, tools=box.schemas) for name, box in environments.toolboxes.items()}
        dialogues = {name: ChatDialogue(encode.chat, encode.image_encoder) for name, encode in encoders.items()}
        return cls(environments, Encoder(encoders, optional=environments.given, unread=unread), dialogues, rounds)

    def episode_config(self, most_episodes: int, context_length: int | None) -> EpisodeConfig:
        """Returns the episodes' settings. Each swaps in the dialogue and the tools of its own environment."""
        fullest = max(self.environments.toolboxes.values(), key=lambda toolbox: len(toolbox.names))
        return EpisodeConfig(next(iter(self.dialogues.values())), fullest, None, most_episodes, context_length)

    def opened(self, prompt: Prompt) -> tuple[Any, Prompt]:
        """Resets a free environment for this row. Returns it, and the prompt with its observation."""
        name = self.encode.environment_of(prompt.source, prompt.columns)
        instance, row = self.environments.take(name), {"prompt": prompt.content, **prompt.columns}
        arguments = {key: value for key, value in row.items() if name is None or key != "environment"}
        if prompt.content == [{"role": "user", "content": ""}] and not _names_prompt(instance.reset):
            del arguments["prompt"]  # it stands in for a missing one
        if not self.environments.given or (observation := instance.reset(**own_copy(arguments))) is None:
            return instance, prompt
        text = _as_text(observation, f"{type(instance).__name__}.reset")
        if isinstance(prompt.content, str):
            row["prompt"] = prompt.content + text
        else:
            *earlier, last = prompt.content
            more = text if isinstance(last["content"], str) else [{"type": "text", "text": text}]
            row["prompt"] = [*earlier, {**last, "content": last["content"] + more}]
        opened = self.encode.with_images(self.encode(prompt.source, row))
        return instance, replace(opened, images=prompt.images) if opened.images == prompt.images else opened


class _ThisThread(Worker):
    """Runs tools on the caller's thread, since scripts for TRL may set alarms there, or share connections."""

    def __init__(self) -> None:
        self._awaited = None

    def submit(self, job: Callable[[], Any]) -> Future:
        (future := Future[Any]()).set_result(job())
        return future

    def retire(self) -> None: ...


class TrlEpisode(EpisodeRunner):
    """An episode that goes on while the model calls tools, and ends with the first turn that calls none."""

    _worker_class = _ThisThread

    def __init__(self, setup: EpisodeSetup, config: EpisodeConfig, request: Request, *rest: Any) -> None:
        dialogue = setup.dialogues[setup.encode.environment_of(request.prompt.source, request.prompt.columns)]
        super().__init__(replace(config, dialogue=dialogue), request, *rest)
        self._setup = setup
        self._lists: dict[int, tuple[Message, list]] = {}  # that tools returned, by the message that has them as text

    def reset(self, seed: int) -> None:
        self.instance, self.request.prompt = self._setup.opened(self.request.prompt)
        super().reset(seed)

    def rollout(self, policy_version: int) -> Rollout:
        """Returns the rollout. It counts as cut off only within a turn, and not when a result finds no room."""
        rollout = super().rollout(policy_version)
        return replace(rollout, finish_reason="stop") if rollout.token_ids[-1] in self._stop_ids else rollout

    @property
    def transcript(self) -> list[tuple[Message, Sequence[int], Sequence[int]]]:
        """The messages, each with the tokens before a turn of the model's and those of that turn."""
        tokens, spans = self.request.token_ids, (turn.span for turn in self._turns)
        lines: list[tuple[Message, Sequence[int], Sequence[int]]] = []
        for message in self._messages:
            start, stop = next(spans) if message["role"] == "assistant" else (0, 0)
            if id(message) in self._lists:  # the rewards get a list as it is, and all else as text
                message = {**message, "content": self._lists[id(message)][1]}
            lines.append((message, [*self.request.prompt.token_ids, *tokens[:start]], tokens[start:stop]))
        return lines

    def _reply(self, text: str, calls: Sequence[Message], malformed: bool) -> Reply:
        if self.request.finish_reason == "length" and len(self.request.token_ids) == self._settings.max_new_tokens:
            self._messages[-1], malformed = {"role": "assistant", "content": text}, True  # a call that was cut off
        if malformed or (self._setup.rounds is not None and len(self._turns) > self._setup.rounds):
            self._turns[-1] = replace(self._turns[-1], tool_calls=0)
            return Reply(done=True)
        reply, tools = Reply(), {name_of(tool): tool for tool in self._setup.environments.tools_of(self.instance)}
        for call in calls:
            name = call["function"]["name"]
            try:
                if name not in tools:
                    raise LookupError(f"Tool {name} not found.")
                result = self._worker.call(tools[name], **own_copy(call["function"]["arguments"]))
                reply.tool_outcomes += outcomes_of(name)
            except Exception as error:
                reply.tool_outcomes += outcomes_of(name, error) if name in tools else ()
                result, reply.tool_failures = {"error": redacted(str(error))}, reply.tool_failures + 1
            content = _as_text(result, f"The tool {name}")
            reply.messages.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": content})
            if isinstance(result, list):
                self._lists[id(reply.messages[-1])] = reply.messages[-1], own_copy(result)
        return reply


def _names_prompt(reset: Callable[..., Any]) -> bool:
    return "prompt" in inspect.signature(reset).parameters


def _as_text(value: Any, origin: str) -> str:
    kinds = (
        {part.get("type") if isinstance(part, Mapping) else None for part in value} if type(value) is list else set()
    )
    if "image" in kinds:
        raise GroupwiseError(f"{origin} returned a picture. Only a dataset's rows may have them: return text.")
    return "".join(part["text"] for part in value) if kinds == {"text"} else str(value)
