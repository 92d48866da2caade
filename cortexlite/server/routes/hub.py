"""Finding a model to pull, and whether it fits this machine."""

from cortexlite.ipc import limits
from cortexlite.ipc.errors import InvalidInput
from cortexlite.models.reference import HubReference
from cortexlite.protocols.cortex import Advice, HubContents, HubQuantisation, HubRepo, HubRepos
from cortexlite.protocols.openai.failures import OPENAI
from cortexlite.server.http.exchange import Exchange
from cortexlite.server.routes.table import Table

table = Table(OPENAI)


@table.route("GET", "/v1/hub/search", reply=HubRepos, query=("q",))
async def search(exchange: Exchange, q: str | None) -> HubRepos:
    """Find GGUF repos on Hugging Face by words of their names, the most downloaded first."""

    def ask() -> HubRepos:
        from cortexlite.models.install import browse  # the hub's client is slow to import

        return HubRepos([HubRepo(*repo) for repo in browse.search(q or "", limits.SEARCH_RESULTS)])

    return await exchange.service.pulls.ask_hub(ask)


@table.route("GET", "/v1/hub/repos/{id}", reply=HubContents)
async def repo(exchange: Exchange, id: str) -> HubContents:
    """List a repo's quantisations, with their sizes and where each would run."""
    if (reference := HubReference.parse(id)) is None:
        raise InvalidInput(f"{id[:200]!r} is not owner/repo.", "id")
    capacity = await exchange.service.pool.capacity()

    def ask() -> HubContents:
        from cortexlite.models.install import browse

        found = browse.contents(reference.repo)
        listed = [HubQuantisation(*one, capacity.place(one.size)) for one in found.quantisations]
        return HubContents(found.repo, listed, found.checkpoint_size)

    return await exchange.service.pulls.ask_hub(ask)


@table.route("GET", "/v1/library/advice", reply=Advice)
async def advice(exchange: Exchange) -> Advice:
    """Say where each of the catalog's models would run, and suggest one for each purpose."""
    capacity, catalog = await exchange.service.pool.capacity(), exchange.service.library.catalog
    return Advice(dict(capacity.places(catalog)), capacity.suggestions(catalog))
