"""Times a model's steps on its cards. `step_budget.py` says what follows from that."""

import random
import time
from collections.abc import Callable
from functools import partial

from cortexlite.ipc.loading import Prices, Profile
from cortexlite.worker.llama.context import Context, Run

_PREFILL_ROWS = 128
_REPEATS = 4
_ENOUGH_SECONDS = 0.2  # for one price. A slow device repeats only once.


def measure_prices(context: Context, draft: Context | None, profile: Profile) -> Prices:
    """It leaves the contexts empty."""
    rows = min(_PREFILL_ROWS, context.cells)
    return Prices(
        one_row=_step_seconds(context, 1),
        two_rows=_step_seconds(context, 2),
        eight_rows=_step_seconds(context, 8),
        prefill_token=_step_seconds(context, rows, outputs=0) / rows,
        checkpoint=_save_seconds(context, on_card=False) if profile.recurrent else 0,
        undo=_save_seconds(context, on_card=profile.undo_on_card) if profile.recurrent else 0,
        draft=_step_seconds(draft, 1) if draft else 0,
    )


def warm_up(context: Context) -> None:
    """Some cards allocate only as they compute. Metal reports a failure with the next batch."""
    for position in range(2):
        context.decode([Run(0, position, [0], 1)])
    context.truncate(0, 0)


def _step_seconds(context: Context, rows: int, outputs: int | None = None) -> float:
    """The tokens differ, so that a mixture's rows go to different experts."""
    tokens = random.Random(0).choices(range(context.vocabulary_size), k=rows)

    def step() -> None:
        context.decode([Run(0, 0, tokens, rows if outputs is None else outputs)])
        context.wait()

    return _fastest(step, tidy=partial(context.truncate, 0, 0))


def _save_seconds(context: Context, *, on_card: bool) -> float:
    context.decode([Run(0, 0, [0], 1)])
    seconds = _fastest(partial(context.save, 0, partial=True, on_card=on_card))
    context.truncate(0, 0)
    return seconds


def _fastest(action: Callable[[], object], tidy: Callable[[], object] = lambda: None) -> float:
    """The first run compiles shaders and reads weights from disk, so there is always a second."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < _REPEATS and sum(times[1:]) < _ENOUGH_SECONDS):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
        tidy()
    return min(times)
