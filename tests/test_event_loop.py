"""Users' async code, which shares one loop and may block."""

import asyncio
from contextvars import ContextVar
from threading import Event, Lock

import pytest

from groupwise.event_loop import Worker, on_our_own_loop


def started(function):
    """As a tool's or an environment's call is."""
    worker = Worker()
    result = worker.submit(lambda: worker.call(function))
    worker.retire()
    return result


def test_a_call_that_blocks_stalls_neither_others_nor_our_requests_and_then_goes_on():
    blocking, released, name, lock = Event(), Event(), ContextVar("name"), asyncio.Lock()

    async def other():
        async with lock:
            return await asyncio.sleep(0.001, "other")

    async def blocks():
        name.set("mine")
        task = asyncio.current_task()
        await asyncio.sleep(0)
        blocking.set()
        released.wait(60)
        async with asyncio.timeout(60):
            return await asyncio.gather(other(), other()), name.get(), asyncio.current_task() is task

    blocked = started(blocks)
    blocking.wait(60)
    assert [each.result(30) for each in (started(other), started(other))] == ["other"] * 2
    assert on_our_own_loop(asyncio.sleep(0, "ours")).result(30) == "ours"
    assert not blocked.done()
    released.set()
    assert blocked.result(30) == (["other"] * 2, "mine", True)


def test_calls_that_do_not_block_take_turns_as_on_any_loop():
    count = 0

    async def adds():
        nonlocal count
        for _ in range(50):
            before = count
            sum(range(2000))
            count = before + 1
            await asyncio.sleep(0)

    for each in [started(adds) for _ in range(8)]:
        each.result(60)
    assert count == 400


def test_a_calls_own_time_limit_and_errors_reach_it():
    async def limited():
        async with asyncio.timeout(0.01):
            await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        started(limited).result()


def test_a_step_that_blocks_with_a_lock_which_the_loop_then_wants_goes_on():
    lock, is_wanted = Lock(), Event()

    async def wants_it():
        is_wanted.set()
        with lock:
            return "got it"

    async def holds_it():
        with lock:
            task = asyncio.create_task(wants_it())
            is_wanted.wait()
            asyncio.get_running_loop().create_future()
        return await task

    assert started(holds_it).result(20) == "got it"
