"""A model's companion files: finds its projector (mmproj), and checks its LoRA adapter."""

from functools import lru_cache
from pathlib import Path

from cortexlite.ipc.errors import Unservable
from cortexlite.ipc.loading import Companion, MediaKind
from cortexlite.models.gguf.header import Header, read_header, role_of
from cortexlite.models.reference import family, projectors, variants

_LIVE_AUDIO_ONLY = ("voxtral_rt", "moshi")  # mtmd aborts if one of these is given a whole clip


def identity(*files: Path) -> str:
    """A stamp that changes whenever one of the files does."""
    try:
        statuses = [file.stat() for file in files]
    except OSError as error:
        raise Unservable(f"{error.filename} cannot be read: {error.strerror}.") from None
    return repr([(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses])


def companion(*files: Path) -> Companion:
    stamp = identity(*files)
    return Companion(str(files[0]), sum(file.stat().st_size for file in files), stamp)


def projectors_beside(weights: Path) -> list[Path]:
    """The projectors that may be this model's, going by their names.

    They are in its folder or, in the Hugging Face cache, at the top of any snapshot of its repo.
    """
    snapshot = [folder for folder in weights.parents if folder.parent.name == "snapshots"]
    all_snapshots = [other for own in snapshot for other in sorted(own.parent.iterdir())]
    for folder in (weights.parent, *snapshot, *all_snapshots):
        names = [file.name for file in folder.glob("*.[gG][gG][uU][fF]") if file.is_file()]
        if found := projectors(names):
            # Prefer those named after this model. Else take those named after no model here.
            own = [name for name in found if _named_after(name, weights.stem)]
            unclaimed = [
                name
                for name in found
                if not any(_named_after(name, model.stem) for model in variants(names))
            ]
            return [folder / name for name in own or unclaimed]
    return []


def _named_after(projector_file: str, model_stem: str) -> bool:
    name = family(projector_file[: -len(".gguf")])
    return bool(name) and family(model_stem).startswith(name)


def find_projector(weights: Path, header: Header) -> Path | None:
    """The projector that fits this model. It fails if there are some, but none can be chosen."""
    fitting, problem = [], None
    for candidate in projectors_beside(weights):
        try:
            fitting.append(check_projector(candidate, weights, header))
        except Unservable as error:
            problem = problem or error
    if len({family(file.stem) for file in fitting}) > 1:
        raise Unservable(
            f"{fitting[0].parent} has several projectors. Name one with 'projector' in a catalog."
        )
    if problem and not fitting:
        raise problem
    return fitting[0] if fitting else None


def media_of(projector: Path) -> list[MediaKind]:
    metadata = read_header(projector).metadata
    kind = metadata.get("clip.audio.projector_type") or metadata.get("clip.projector_type")
    media: list[MediaKind] = ["image"] if metadata.get("clip.has_vision_encoder") else []
    if metadata.get("clip.has_audio_encoder") and kind not in _LIVE_AUDIO_ONLY:
        media.append("audio")
    return media


def check_projector(file: Path, weights: Path, header: Header) -> Path:
    own = read_header(file)
    if role_of(file) != "projector" or not media_of(file):
        raise Unservable(f"{file} is not a projector for images or audio clips.")
    # Outside the vision (v.) and audio (a.) encoders, some tensor must have the model's width.
    projection = [shape for name, shape in own.shapes.items() if not name.startswith(("v.", "a."))]
    if projection and not any(header.width in shape for shape in projection):
        raise Unservable(
            f"{file} is a projector for another model than {weights.name}: it makes no rows of "
            f"{header.width} numbers."
        )
    return file


@lru_cache(maxsize=1024)
def check_adapter(adapter: Companion, weights: tuple[Path, ...], _identity: str) -> None:
    """Fail unless the adapter fits these weights. `_identity` is theirs, and keys the cache."""
    own, base = read_header(Path(adapter.path)), read_header(weights[0])
    if role_of(Path(adapter.path)) != "adapter":
        raise Unservable(f"{adapter.path} is not a LoRA adapter.")
    if "adapter.alora.invocation_tokens" in own.metadata:
        raise Unservable(f"{adapter.path} is an activated LoRA, which cannot be served.")
    refusal = f"{adapter.path} is an adapter for another base than {weights[0].name}"
    if own.architecture != base.architecture:
        raise Unservable(f"{refusal}: it is for {own.architecture}, not {base.architecture}.")
    shapes = {name: shape for file in weights for name, shape in read_header(file).shapes.items()}
    for name, a_shape in own.shapes.items():
        if name.endswith(".lora_a") and not name.startswith("token_embd"):
            target = name.removesuffix(".lora_a")
            if target not in shapes:
                raise Unservable(f"{refusal}: it changes {target}, which the base lacks.")
            shape = a_shape[:1] + own.shapes.get(f"{target}.lora_b", ())[1:2]
            if shape != shapes[target][:2]:
                raise Unservable(f"{refusal}: its {target} is {shape}, not {shapes[target]}.")
