"""Runs async functions for code that is not async."""

import asyncio
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any


@cache
def _loop(process_id: int) -> asyncio.AbstractEventLoop:
    # One for good, since clients and semaphores belong to the loop that first used them. It has a thread of its
    # own because a notebook already runs a loop in the calling thread.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="oncemap-async", daemon=True).start()
    return loop


def run_concurrently(calls: Sequence[tuple[Callable[..., Any], tuple[Any, ...]]]) -> list[Any]:
    """Each call's result or exception, in order."""

    async def call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        return await function(*arguments)

    async def call_all() -> list[Any]:
        return await asyncio.gather(*(call(*each) for each in calls), return_exceptions=True)

    future = asyncio.run_coroutine_threadsafe(call_all(), _loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()
