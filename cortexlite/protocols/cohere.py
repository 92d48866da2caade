"""POST /v1/rerank, in the shape that Cohere and Jina share."""

import math
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from cortexlite.ipc import limits
from cortexlite.ipc.events import Score
from cortexlite.ipc.jobs import Rerank
from cortexlite.protocols.decoding import Unsupported, refuse_unsupported
from cortexlite.protocols.openai.embeddings import InputUsage
from cortexlite.protocols.openai.options import TokenCount
from cortexlite.protocols.reply import Accumulator, new_id


class Document(Struct):
    text: str


class RerankRequest(Struct):
    model: str
    query: Annotated[str, Meta(min_length=1)]
    documents: Annotated[list[str | Document], Meta(min_length=1, max_length=limits.INPUTS)]
    top_n: TokenCount | None = None
    return_documents: bool | None = None
    truncate: bool | None = None
    max_tokens_per_doc: TokenCount | None = None
    rank_fields: Unsupported = None

    @property
    def texts(self) -> list[str]:
        return [d if isinstance(d, str) else d.text for d in self.documents]

    def to_job(self) -> Rerank:
        refuse_unsupported(self, {"rank_fields": [["text"]]})
        return Rerank(self.query, self.texts, bool(self.truncate), self.max_tokens_per_doc)


class Ranked(Struct):
    index: int
    relevance_score: float
    logit: float
    document: Document | UnsetType = UNSET


class Ranking(Struct):
    id: str
    model: str
    results: list[Ranked]
    usage: InputUsage


def ranking(request: RerankRequest, model: str, accumulator: Accumulator) -> Ranking:
    texts = request.texts
    scores = [score for score in accumulator.others if isinstance(score, Score)]
    results = [
        Ranked(
            score.index,
            1 / (1 + math.exp(min(-score.logit, 700))),  # the sigmoid, without overflow
            score.logit,
            UNSET if request.return_documents is False else Document(texts[score.index]),
        )
        for score in sorted(scores, key=lambda score: (-score.logit, score.index))[: request.top_n]
    ]
    usage = InputUsage(accumulator.prompt_tokens, accumulator.prompt_tokens)
    return Ranking(new_id("rerank-"), model, results, usage)
