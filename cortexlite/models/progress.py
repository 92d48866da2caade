"""Progress reports from downloads and conversions."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct


class Progress(Struct, omit_defaults=True):
    """`planned` comes before a download, with its size and the model's memory. `waiting` repeats
    while another pull holds the file."""

    status: Literal["planned", "waiting", "downloading", "verifying", "converting", "quantising"]
    file: str
    completed: int
    total: int
    memory: int = 0


Report = Callable[[Progress], None]
"""Called as work advances. It may raise to end the work."""
