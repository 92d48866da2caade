"""The reply of GET /props."""

from typing import Any

from msgspec import Struct

from cortexlite import __version__
from cortexlite.ipc.jobs import Sampling
from cortexlite.ipc.loading import MediaKind, Ready


class Properties(Struct):
    model_alias: str
    model_path: str
    default_generation_settings: dict[str, Any]
    total_slots: int
    chat_template: str
    bos_token: str
    eos_token: str
    modalities: dict[str, bool]
    build_info: str = f"cortexlite {__version__}"


def properties(
    name: str, file: str, sampling: Sampling, ready: Ready, media: list[MediaKind]
) -> Properties:
    return Properties(
        model_alias=name,
        model_path=file,
        default_generation_settings={"n_ctx": ready.context, "params": sampling.given},
        total_slots=ready.slots,
        chat_template=ready.tokenizer["chat_template"] or "",
        bos_token=ready.tokenizer["bos_token"] or "",
        eos_token=ready.tokenizer["eos_token"] or "",
        modalities={"vision": "image" in media, "audio": "audio" in media},
    )
