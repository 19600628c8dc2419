"""A program that plays a verifiers environment's episodes, many at a time, and only on this machine.

It runs under the interpreter that has verifiers 0.4, and so imports nothing of groupwise. Its argument is a socket's
descriptor, which carries lines of JSON. A request has a `number` and an `action`: load, and then describe, play or
stop. Its reply has that number, and a `result` or an `error`.
"""

import asyncio
import json
import os
import re
import secrets
import shutil
import socket
import sys
import traceback
from argparse import Namespace
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import Any, NoReturn
from urllib.parse import urlsplit

import aiohttp
import httpx
import verifiers.v1 as vf
from aiohttp import web
from openai import AsyncOpenAI
from pydantic import BaseModel, ValidationError
from verifiers.v1 import clients, runtimes
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.null import NullHarness, NullHarnessConfig
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.interception.tunnel import PrimeTunnel
from verifiers.v1.utils import loaders
from verifiers.v1.utils.compile import resolve_runtime_config, validate_pairing

Json = dict[str, Any]

_HOST = "127.0.0.1"
_MARK = "GROUPWISE_CHILD"  # by which the trainer finds the processes to kill
_RELAY_KEY = "GROUPWISE_RELAY_API_KEY"  # verifiers keeps names with API_KEY from the programs that it starts
_LARGEST_MESSAGE = 1 << 30  # bytes
_TEARDOWN_SECONDS = 2  # that a stopped episode gets, before its processes are killed
_RUNTIMES = "{'type': 'docker'}, or {'type': 'subprocess'} to run without a sandbox"
_OWN_MODEL = "{'model': ..., 'client': {'base_url': ..., 'api_key_var': ...}}"


class Refusal(Exception):
    """An error whose message says all that the user needs."""


@dataclass
class Play:
    """An episode that is running."""

    base_url: str
    api_key: str
    mark: str
    has_processes: bool = False


_playing: ContextVar[Play | None] = ContextVar("playing", default=None)


# Loading


def loaded(id: str, args: Json) -> Any:
    """Returns the environment of this id, with local runtimes, and without any address that `args` do not name."""
    paired, _, taskset = id.rpartition("+")
    try:
        # A copy, since verifiers writes its defaults into it, which would then pass for addresses that were named.
        config = loaders.resolve_env_config(_settings(taskset, paired, deepcopy(args)))
    except ValidationError as error:  # its own text would show the values, which may be keys
        faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise Refusal(f"it refuses its arguments. {'; '.join(faults)}") from None
    roles = {name: _local_role(name, config) for name in agent_config_fields(config)}
    env = loaders.load_environment(config.model_copy(update=roles))
    for path, value in _nested(env.config):
        if isinstance(value, runtimes.PrimeConfig | runtimes.ModalConfig | runtimes.E2BConfig):
            raise Refusal(f"{path} is {value.type}, a sandbox in a cloud. Set it to {_RUNTIMES}")
        if isinstance(value, clients.BaseClientConfig):
            _check_address(path, value.base_url, args)
    return env


def _settings(taskset: str, paired: str, args: Json) -> Json:
    """Returns an environment's config, in which an argument that is not its own is its task set's."""
    of_the_taskset = _taskset_config(taskset).model_fields.keys() - {"id"}
    fields = loaders.env_config_type(taskset, paired).model_fields
    if unknown := sorted(args.keys() - fields.keys() - of_the_taskset):
        names = ", ".join(sorted(of_the_taskset | fields.keys() - {"id"}))
        raise Refusal(f"it has no argument {unknown[0]!r}. It has: {names}")
    own = {name: value for name, value in args.items() if name in fields}
    own |= {name: _as_meant(value) for name, value in own.items() if isinstance(fields[name].default, vf.AgentConfig)}
    if not isinstance(given := own.get("taskset", {}), dict) or "id" in given:
        raise Refusal("taskset must be a dict of the task set's arguments, without its id")
    others = {name: value for name, value in args.items() if name not in fields}
    return own | {"id": paired, "taskset": others | given | {"id": taskset}}


def _taskset_config(id: str) -> Any:
    try:
        module = loaders.import_taskset(id)
        is_legacy = hasattr(module, "load_environment") and not any(
            isinstance(each, type) and issubclass(each, vf.Taskset) for each in vars(module).values()
        )
    except (ImportError, AttributeError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, ModuleNotFoundError) else error
        is_legacy = bool(re.search(r"'verifiers(?!\.v1)['.]", str(cause)))  # it asks for what has been removed
        if not is_legacy and isinstance(cause, ModuleNotFoundError):
            raise Refusal(f"{sys.executable} has no module {cause.name!r}. Install it there") from None
        if not is_legacy:
            raise
    if is_legacy:
        raise Refusal(
            "it is written for an earlier verifiers. Version 0.4 has no SingleTurnEnv or MultiTurnEnv, and loads only "
            "a verifiers.v1.Taskset. Install a release of the environment that has one"
        )
    return loaders.taskset_config_type(id)


def _as_meant(role: Any) -> Any:
    """Gives a role's client its usual type, and reads YAML's `harness: {id: null}` as that harness, not as bash."""
    if isinstance(role, dict) and isinstance(client := role.get("client"), dict):
        role = role | {"client": {"type": "eval"} | client}
    if isinstance(role, dict) and isinstance(harness := role.get("harness"), dict) and harness.get("id", "") is None:
        role = role | {"harness": harness | {"id": "null"}}
    return role


def _local_role(name: str, config: Any) -> Any:
    """Returns a role without verifiers' defaults, which are a cloud's sandbox and a shell for the model."""
    role, harness = getattr(config, name), config.agent_harnesses()[name]
    is_placed = "runtime" in role.model_fields_set
    runtime = role.runtime if is_placed else runtimes.SubprocessConfig()
    if role.harness is None and harness.id == "bash" and runtime.type == "subprocess":
        harness = NullHarnessConfig(id="null")
    if not is_placed and loaders.harness_class(harness.id).EXECUTES_CODE:
        raise Refusal(f"the harness {harness.id} runs code that the model writes. Set {name}.runtime to {_RUNTIMES}")
    return role.model_copy(update={"runtime": runtime, "harness": harness})


def _nested(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields a config and all that it holds, each with its dotted name."""
    yield path, value
    if isinstance(value, BaseModel | dict | list | tuple):
        for name, each in enumerate(value) if isinstance(value, list | tuple) else dict(value).items():
            yield from _nested(each, f"{path}.{name}".lstrip("."))


def _check_address(what: str, url: str, args: Json) -> None:
    is_named = any(value == url for _, value in _nested(args))
    if not is_named and urlsplit(url).hostname not in (_HOST, "localhost", "::1"):
        raise Refusal(
            f"{what} would call a model at an address that you have not named. Give it a base_url, a model and an "
            "api_key_var among the arguments"
        )


# Changes to verifiers, for what its config cannot say


def keep_local(args: Json) -> None:
    """Makes verifiers refuse the sandboxes, tunnels and model clients that an environment's code builds for itself."""

    def refuse(self: Any, *_: Any, **__: Any) -> NoReturn:
        raise Refusal(f"it asks for a {type(self).__name__}, which is in a cloud. Only local runtimes can be used")

    for kind in (runtimes.PrimeRuntime, runtimes.ModalRuntime, runtimes.E2BRuntime, PrimeTunnel):
        kind.__init__ = refuse
    usual = clients.base.build_async_httpx

    def checked(config: Any) -> Any:
        _check_address(f"its {type(config).__name__}", config.base_url, args)
        return usual(config)

    clients.base.build_async_httpx = clients.eval.build_async_httpx = checked


def adapt_the_subprocess_runtime() -> None:
    """Marks each episode's processes as its own, and keeps verifiers from downloading uv or what we have already."""
    runtime = runtimes.SubprocessRuntime
    usual_variables, usual_script = runtime.process_env, runtime.prepare_uv_script

    def process_env(self: Any, env: dict[str, str]) -> dict[str, str]:
        if (play := _playing.get()) is None:
            return usual_variables(self, env)
        play.has_processes = True
        return usual_variables(self, env) | {_MARK: play.mark}

    async def prepare_uv_script(self: Any, script: Any, *rest: Any, **options: Any) -> list[str]:
        if script == CHAT_PROGRAM_SOURCE:  # verifiers itself depends on all that it imports
            return [sys.executable, "-P", "-c", script]
        if shutil.which("uv") is None:
            raise Refusal(f"it runs a script with uv. Run: {sys.executable} -m pip install uv")
        return await usual_script(self, script, *rest, **options)

    runtime.process_env, runtime.prepare_uv_script = process_env, prepare_uv_script
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])


def run_the_null_harness_here() -> None:
    """Runs the null harness's own chat loop in this process. verifiers would start an interpreter for every turn."""
    program: Any = ModuleType("chat_program")
    exec(CHAT_PROGRAM_SOURCE, vars(program))
    usual = NullHarness.launch

    async def launch(self: Any, *given: Any, tool_interception_url: str | None = None) -> Any:
        ctx, _, runtime, endpoint, secret, mcp_urls, data = given
        if runtime.type != "subprocess" or self.config.resolved_env:
            return await usual(self, *given, tool_interception_url=tool_interception_url)
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        messages += [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt)
        specs = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        flags = Namespace(tool_interception_url=tool_interception_url, api_key=secret, bash=0, edit=0, search=0)
        try:
            # Plain HTTP on loopback, so no certificates are loaded.
            async with httpx.AsyncClient(verify=False, trust_env=False, timeout=None) as http, AsyncExitStack() as mcp:
                client = AsyncOpenAI(base_url=endpoint, api_key=secret, http_client=http, timeout=None)  # type: ignore[arg-type, unused-ignore]
                tools, dispatch, servers = await program.connect_mcp({"mcpServers": specs}, mcp)
                chat = program.Compactor(client, ctx.model, tools, False, None)
                await program.run_chat_loop(flags, chat, messages, dispatch, servers, http)
        except (Exception, SystemExit):
            return runtimes.ProgramResult(1, "", traceback.format_exc())
        return runtimes.ProgramResult(0, "", "")

    NullHarness.launch = launch


# Playing


class Relay:
    """Passes the policy's calls to the trainer, each under its episode's key.

    verifiers keeps an HTTP client for every key until it ends, so it gets one key, and names the run in a header.
    """

    def __init__(self) -> None:
        self.runs: dict[str, tuple[Any, Play]] = {}  # by the id of the trace
        self._key = os.environ[_RELAY_KEY] = secrets.token_hex(24)

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[Any]:
        """Yields the config of a client that calls it."""
        application = web.Application(client_max_size=_LARGEST_MESSAGE)
        application.router.add_route("*", "/v1/{path:.*}", self._handle)
        await (server := web.AppRunner(application, access_log=None, shutdown_timeout=1)).setup()
        await web.TCPSite(server, _HOST, 0, backlog=4096).start()
        connector, patient = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        try:
            async with aiohttp.ClientSession(connector=connector, timeout=patient) as self._http:
                url = f"http://{_HOST}:{server.addresses[0][1]}/v1"
                yield clients.EvalClientConfig(base_url=url, api_key_var=_RELAY_KEY)
        finally:
            await server.cleanup()

    async def _handle(self, request: web.Request) -> web.Response:
        key = request.headers.get("Authorization", request.headers.get("X-Api-Key", "")).rpartition(" ")[2]
        if key != self._key or (run := self.runs.get(request.headers.get("X-Session-ID", ""))) is None:
            return web.json_response({"error": {"message": "This call is of no episode that is running."}}, status=401)
        trace, play = run
        if not trace.agent.trainable:
            return web.json_response({"error": {"message": _not_the_policy(trace.agent.name)}}, status=400)
        headers = {"Authorization": f"Bearer {play.api_key}"}
        headers["X-Stainless-Retry-Count"] = request.headers.get("X-Stainless-Retry-Count", "0")
        url = f"{play.base_url}/{request.match_info['path']}"
        async with self._http.request(request.method, url, data=await request.read(), headers=headers) as reply:
            body = await reply.read()
        if reply.status == 400 and json.loads(body)["error"]["code"] == "max_turns_exceeded":
            trace.stop("max_turns")  # as at verifiers' own limit, after which the episode is still scored
        return web.Response(body=body, status=reply.status, content_type=reply.content_type)


def _not_the_policy(role: str) -> str:
    return f"the role {role!r} is not the policy's, and needs a model of its own. Give {role}={_OWN_MODEL}"


async def policy_of(env: Any, context: Any) -> Any:
    """Returns the one role that the policy plays: that without a client of its own."""
    await env.setup(agents := env._episode_agents(context, [], None, None))  # which says what is trainable
    ours = [name for name, role in agent_config_fields(env.config).items() if role.client is None]
    for name in ours:
        if not getattr(agents, name).trainable or getattr(env.config, name).model is not None:
            raise Refusal(_not_the_policy(name))
    if not ours:
        raise Refusal("every role has a client of its own, so none is left for the policy. Remove one's client")
    if len(ours) > 1:
        raise Refusal(
            f"an episode has one reward, so the policy cannot play both {ours[0]} and {ours[1]}. Give all roles but "
            f"one a model of their own, as in {ours[1]}={_OWN_MODEL}"
        )
    return getattr(agents, ours[0])


def task_of(env: Any, row: Json) -> Any:
    """Builds a task from its row, as verifiers' own server does."""
    kind = env.taskset.task_type()
    return kind(kind.data_type().model_validate({"prompt": None} | row), env.config.taskset.task)


def description(env: Any, policy: Any, most: int, most_if_endless: int) -> Json:
    """Returns the first tasks as rows, the fields that a task has, and a digest of the environment's code."""
    most = most if env.taskset.bounded else most_if_endless
    if not (tasks := list(islice(env.taskset, most + env.taskset.bounded))):
        raise Refusal("its task set is empty. Check its arguments")
    rows = [task.data.model_dump(mode="json") for task in tasks[:most]]
    fields, usual = type(tasks[0].data).model_fields, vf.TaskData().model_dump(mode="json")
    idle = {
        name
        for name, value in usual.items()
        if fields[name].default == vf.TaskData.model_fields[name].default and all(row[name] == value for row in rows)
    }
    # The trainer takes a row without a prompt, but not one whose prompt is None.
    rows = [{k: v for k, v in row.items() if k not in idle and (k, v) != ("prompt", None)} for row in rows]
    again = task_of(env, rows[0])
    if type(again) is not type(tasks[0]) or again.hash != tasks[0].hash or any(f.exclude for f in fields.values()):
        raise Refusal(
            "a task cannot be built again from its data. Declare the classes, as in Taskset[MyTask, MyConfig] and "
            "Task[MyData], and exclude no field"
        )
    try:
        validate_pairing(policy.harness, type(again), resolve_runtime_config(policy.runtime_config, again))
    except ValueError as error:
        hint = " For a container, give the role {'runtime': {'type': 'docker'}}" * ("subprocess" in str(error))
        raise Refusal(f"{str(error).partition('; use')[0].rstrip('.')}.{hint}") from None
    return {
        "rows": rows,
        "is_cut": len(tasks) > most,
        "fields": sorted({*fields, *(name for row in rows for name in row)}),
        "required": [name for name, each in fields.items() if each.is_required() and name != "prompt"],
        "code": _digest_of_the_code(env.config),
    }


def _digest_of_the_code(config: Any) -> str:
    digest, paired = sha256(), [loaders.import_environment(config.id)] if config.id else []
    for module in (loaders.import_taskset(config.taskset.id), *paired):
        file = Path(module.__file__)
        for each in sorted(file.parent.rglob("*.py")) if hasattr(module, "__path__") else [file]:
            digest.update(each.read_bytes())
    return digest.hexdigest()


async def played(env: Any, context: Any, relay: Relay, play: Play, row: Json) -> Json:
    """Plays an episode and returns its reply. Several runs of the policy's role count by their mean."""
    _playing.set(play)
    ids = []

    def admit(trace: Any) -> None:
        ids.append(trace.id)
        relay.runs[trace.id] = trace, play

    try:
        episode = await env.run_slot(*env.slots(task_of(env, row)), context, on_trace=admit)
    finally:
        for each in ids:
            del relay.runs[each]
    if not env.complete(episode):
        # A role's own failure says more than the error that the environment then raises.
        errors = [*episode.errors, *(each.last_error for each in episode.traces if not each.ok and each.last_error)]
        if not errors:
            raise Refusal("the environment does not count the episode as complete")
        return {"error": f"{errors[-1].type}: {errors[-1].message}", "traceback": errors[-1].traceback or ""}
    if not (traces := [each for each in episode.traces if each.agent.config.client == context.client]):
        raise Refusal("the policy's role did not play")
    if any(each.stop_condition == "scoring_timeout" for each in traces):  # its reward would be a part of the sum
        raise Refusal("scoring ran past the environment's timeout")
    figures: dict[str, list[float]] = {}
    for trace in traces:
        scores = {name: reward.score for name, reward in trace.rewards.items() if reward is not None}
        for name, value in (trace.metrics | scores).items():
            figures.setdefault(name, []).extend([] if value is None else [value])
    result = {
        "completion": traces[-1].last_reply,
        "reward": fmean(each.reward for each in traces) if any(each.rewards for each in traces) else None,
        "env_metrics": {name: fmean(values) for name, values in figures.items() if values},
    }
    return {"result": result}


# The trainer's requests


def _failure(error: BaseException) -> Json:
    if isinstance(error, Refusal):
        return {"error": str(error)}
    return {"error": f"{type(error).__name__}: {error}", "traceback": "".join(traceback.format_exception(error))}


async def serve(connection: socket.socket) -> None:
    """Answers requests until the trainer hangs up."""
    reader, writer = await asyncio.open_connection(sock=connection, limit=_LARGEST_MESSAGE)
    episodes: dict[int, tuple[asyncio.Task, asyncio.Event]] = {}  # each with the event that ends it

    async def reply(request: Json, content: Json) -> None:
        writer.write(json.dumps({"number": request["number"], **content}).encode() + b"\n")
        await writer.drain()

    async def attend(request: Json, play: Play, over: asyncio.Event) -> None:
        task = asyncio.create_task(played(env, context, relay, play, request["row"]))
        task.add_done_callback(lambda _: over.set())
        await over.wait()
        if task.cancel():
            await asyncio.wait([task], timeout=_TEARDOWN_SECONDS)
        if not task.done() or task.cancelled():
            content = {"error": "the episode was cancelled"}
        else:
            content = _failure(error) if (error := task.exception()) else task.result()
        del episodes[request["number"]]
        await reply(request, content | {"has_processes": play.has_processes})

    async with AsyncExitStack() as stack:
        request = json.loads(await reader.readline())
        try:
            keep_local(request["args"])
            adapt_the_subprocess_runtime()
            run_the_null_harness_here()
            env, relay = loaded(request["id"], request["args"]), Relay()
            context = clients.ModelContext("groupwise", await stack.enter_async_context(relay.listening()))
            await stack.enter_async_context(env.serving())
            policy = await policy_of(env, context)
        except Exception as error:
            return await reply(request, _failure(error))
        await reply(request, {"result": None})
        while line := await reader.readline():
            match request := json.loads(line):
                case {"action": "describe"}:
                    try:
                        content = {"result": description(env, policy, request["most"], request["most_if_endless"])}
                    except Exception as error:
                        content = _failure(error)
                    await reply(request, content)
                case {"action": "play", "number": number}:
                    play = Play(request["base_url"], request["api_key"], f"{os.environ[_MARK]}{number}/")
                    episodes[number] = asyncio.create_task(attend(request, play, over := asyncio.Event())), over
                case {"action": "stop", "number": number} if number in episodes:
                    episodes[number][1].set()
        for _, over in episodes.values():
            over.set()
        await asyncio.gather(*(task for task, _ in episodes.values()), return_exceptions=True)


if __name__ == "__main__":
    (trainer := socket.socket(fileno=int(sys.argv.pop()))).set_inheritable(False)
    asyncio.run(serve(trainer))
