"""llama-server's `timings` object, which reports the speed of prefill and decode."""

from msgspec import Struct

from cortexlite.protocols.reply import Accumulator


class Timings(Struct):
    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float


def timings(accumulator: Accumulator) -> Timings:
    prefill = _rates(
        accumulator.prompt_tokens - accumulator.cached_tokens, accumulator.prefill_seconds
    )
    decode = _rates(accumulator.completion_tokens, accumulator.decode_seconds)
    return Timings(accumulator.cached_tokens, *prefill, *decode)


def _rates(tokens: int, seconds: float) -> tuple[int, float, float, float]:
    return tokens, 1000 * seconds, 1000 * seconds / (tokens or 1), tokens / (seconds or 1)
