"""Waiting for the first of several things."""

import asyncio
from collections.abc import Coroutine
from typing import Any


async def race(*waits: Coroutine[Any, Any, None]) -> None:
    """Run these until one returns or raises, and cancel the rest."""
    tasks = [asyncio.create_task(wait) for wait in waits]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()
