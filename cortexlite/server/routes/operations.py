"""Health and metrics."""

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from cortexlite.ipc.errors import Unavailable
from cortexlite.protocols.openai.failures import OPENAI
from cortexlite.server.http.exchange import Exchange
from cortexlite.server.routes.table import Table

table = Table(OPENAI)


@table.route("GET", "/healthz", reply=dict[str, str])
@table.route("GET", "/health", reply=dict[str, str])
async def health(exchange: Exchange) -> dict[str, str]:
    """200 once the named models are loaded, and 503 before that and while draining."""
    phase = exchange.service.phase
    if phase != "ok":
        raise Unavailable(f"The server is {phase}.", code=phase)
    return {"status": phase}


@table.route("GET", "/metrics")
async def metrics(exchange: Exchange) -> None:
    """Prometheus metrics."""
    await exchange.start(200, {"content-type": CONTENT_TYPE_LATEST})
    await exchange.write(generate_latest(exchange.service.metrics.registry), last=True)
