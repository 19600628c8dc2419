"""Small environments for verifiers, and an interpreter that has them and can reach only loopback."""

import pytest

from tests.shared import ROOT

SUMS = """
import asyncio, itertools, json
import verifiers.v1 as vf

class Sum(vf.TaskData):
    answer: str
    does: str = ""
    pids: str = ""

class SumTask(vf.Task[Sum]):
    @vf.reward(weight=2)
    async def correct(self, trace):
        return float(trace.last_reply == self.data.answer)

    @vf.reward(weight=0.01)
    async def variety(self, trace):
        print(json.dumps({"number": 0, "result": "noise"}), flush=True)
        await asyncio.sleep(600 * (self.data.does == "scores slowly"))
        return len(set(trace.last_reply))

    @vf.metric
    async def turns(self, trace):
        return trace.num_turns

class SumsConfig(vf.TasksetConfig):
    size: int = 3
    api_key: str = ""

class Sums(vf.Taskset[SumTask, SumsConfig]):
    def load(self):
        for n in range(self.config.size) if self.config.size else itertools.count():
            yield SumTask(Sum(prompt=f"Add 2 and {n}.", system_prompt="Be brief.", answer=str(2 + n)), self.config.task)

__all__ = ["Sums"]
"""
GAMES = """
import asyncio, os, sys, time
import verifiers.v1 as vf
from verifiers.v1 import clients, runtimes
from verifiers.v1.interception.tunnel import PrimeTunnel
from sums import Sums

class GameConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()

class Game(vf.Env[GameConfig]):
    async def run(self, task, agents):
        does = task.data.does
        agents.agent.trainable = does != "is untrained"
        async with agents.agent.provision() as box, agents.agent.interaction(task, runtime=box) as chat:
            if task.data.pids:
                await box.run(["sh", "-c", f"setsid sleep 600 > /dev/null 2>&1 & echo $! >> {task.data.pids}"], {})
            if does == "is silent":
                return
            said = await chat.turn()
            for _ in range({"talks": 2, "talks on": 99}.get(does, 0)):
                if not said.terminated:
                    said = await chat.turn("Again.")
            match does:
                case "raises": raise KeyError("it went wrong")
                case "hangs": await asyncio.sleep(600)
                case "blocks": time.sleep(600)
                case "dies": print("its last words", file=sys.stderr, flush=True), os._exit(3)
                case "makes a sandbox": runtimes.make_runtime(runtimes.PrimeConfig())
                case "makes a tunnel": PrimeTunnel()
                case "makes a judge": clients.base.build_async_openai(vf.JudgeConfig())

__all__ = ["Sums", "Game"]
"""
ADDING = """
import verifiers.v1 as vf

class Calculator(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "calc"

    @vf.tool
    async def add(self, a: int, b: int) -> str:
        "Adds two numbers."
        return f"The sum is {a + b}."

class Adding(vf.Taskset[vf.Task]):
    @classmethod
    def toolsets(cls, config):
        return [Calculator(vf.SharedToolsetConfig())]

    def load(self):
        yield vf.Task(vf.TaskData(prompt=[{"role": "user", "content": "Add 2 and 3."}]), self.config.task)

__all__ = ["Adding"]
if __name__ == "__main__":
    Calculator.run()
"""
ONLY_LOOPBACK = """
import sys

def refuse(event, arguments):
    address = arguments[1] if event == "socket.connect" else arguments if event == "socket.getaddrinfo" else None
    if isinstance(address, tuple) and address[0] not in ("127.0.0.1", b"127.0.0.1", "localhost", "::1"):
        raise OSError(f"The tests allow only loopback, not {address[0]}")

sys.addaudithook(refuse)
"""
_OF_SUMS = "import verifiers.v1 as vf\nfrom sums import Sum, Sums, SumTask\n__all__ = ['Sums']\n"
MODULES = {
    **{"sums": SUMS, "games": GAMES, "adding": ADDING, "sitecustomize": ONLY_LOOPBACK},
    "endless": _OF_SUMS + "class Sums(Sums):\n    INFINITE = True\n",
    "boxed": _OF_SUMS + "class Boxed(SumTask):\n    NEEDS_CONTAINER = True\n"
    "class Sums(vf.Taskset[Boxed]):\n    def load(self):\n        yield Boxed(Sum(prompt='a', answer='b'))\n",
    "undeclared": _OF_SUMS + "class Sums(vf.Taskset):\n"
    "    def load(self):\n        yield SumTask(Sum(prompt='a', answer='b'))\n",
    "two_players": _OF_SUMS + "class Both(vf.EnvConfig):\n    black: vf.AgentConfig = vf.AgentConfig()\n"
    "    white: vf.AgentConfig = vf.AgentConfig()\n"
    "class Match(vf.Env[Both]):\n    async def run(self, task, agents): ...\n__all__ = ['Sums', 'Match']\n",
    "old_function": "import verifiers as vf\ndef load_environment():\n    return vf.SingleTurnEnv()\n",
    "old_class": "import verifiers as vf\nclass Old(vf.MultiTurnEnv): ...\n",
    "needy": "import not_installed\n",
}


def write_environment(folder):
    """Makes `folder` look like a virtual environment with verifiers and the modules. Skips if verifiers is absent."""
    if not ((home := ROOT / ".venv-verifiers") / ".ready").exists():
        pytest.skip(f"{home.name} is absent: run scripts/install_peers.sh verifiers")
    (folder / "bin").mkdir(parents=True)
    for name, code in MODULES.items():
        (folder / f"{name}.py").write_text(code)
    # With a home of its own, it finds no login and leaves no cache.
    launch = f"exec env -u PRIME_API_KEY HOME='{folder}' PYTHONPATH='{folder}' '{home}/bin/python' \"$@\""
    (folder / "bin/python").write_text(f"#!/bin/sh\n{launch}\n")
    (folder / "bin/python").chmod(0o755)
    return folder
