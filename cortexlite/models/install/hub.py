"""Fetches files into the standard Hugging Face cache.

huggingface-hub neither resumes across calls nor checks hashes. So each blob is fetched and checked
here, and then huggingface-hub finds it in place and links it into a snapshot.
"""

import hashlib
import io
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx2
import huggingface_hub as hf
from huggingface_hub import errors, file_download, utils

from cortexlite.home import check_length, commit, hub_cache, is_reserved, writing
from cortexlite.ipc.errors import HubFailure, InvalidInput, NoSpace, NotFound, format_size, see
from cortexlite.models import ledger
from cortexlite.models.inventory.locations import PARTIAL_SUFFIX
from cortexlite.models.progress import Progress, Report

utils.disable_progress_bars()  # type: ignore[attr-defined]
utils.logging.set_verbosity_error()  # type: ignore[no-untyped-call]


_BESIDE_WEIGHTS = 3 * 10**8  # bytes of memory for the process and a short context


class _HubFile(NamedTuple):
    name: str
    commit: str
    size: int
    blob: Path

    @property
    def unfinished(self) -> Path:
        return self.blob.with_name(self.blob.name + PARTIAL_SUFFIX)

    @property
    def in_snapshot(self) -> Path:
        return self.blob.parent.parent / "snapshots" / self.commit / self.name


def list_files(repo: str) -> tuple[str, list[str]]:
    """A repo's id as the hub spells it, and its files."""
    with explained(repo):
        info = hf.model_info(repo, timeout=30)
    spelled = info.id if info.id.lower() == repo.lower() else repo
    return spelled, [sibling.rfilename for sibling in info.siblings or []]


def check_space(folder: Path, needed: int, what: str) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise NoSpace(
            f"{what} needs {format_size(needed)}, and {folder} has {format_size(free)} free."
        )


def download(
    repo: str, names: Sequence[str], report: Report, loaded: float | None = None
) -> list[Path]:
    """For a model's weights, `loaded` is the bytes of memory that each downloaded byte takes."""
    with explained(repo):
        files = [_look_up(repo, name) for name in names]
        for file in files:
            for path in (file.in_snapshot, Path(f"{file.unfinished}.lock")):
                check_length(path, "HF_HUB_CACHE")
        missing = [file for file in files if not _present(repo, file)]
        begun = sum(file.unfinished.stat().st_size for file in missing if file.unfinished.exists())
        check_space(hub_cache(), sum(file.size for file in missing) - begun, repo)
        if missing and loaded:
            memory = round(loaded * sum(file.size for file in files)) + _BESIDE_WEIGHTS
            report(Progress("planned", repo, begun, sum(file.size for file in missing), memory))
        for file in files:
            with writing(
                file.unfinished, partial(report, Progress("waiting", file.name, 0, file.size))
            ):
                if not _present(repo, file):
                    _fetch(repo, file, report)
                hf.hf_hub_download(repo, file.name, revision=file.commit)
        return [file.in_snapshot for file in files]


def _place(file: _HubFile) -> Path:
    """Where there are no symlinks, huggingface-hub would copy a blob and keep both."""
    linkable = file_download.are_symlinks_supported(file.blob.parent.parent)
    return file.blob if linkable else file.in_snapshot


def _present(repo: str, file: _HubFile) -> bool:
    cached = hf.try_to_load_from_cache(repo, file.name, revision=file.commit)
    return isinstance(cached, str) or file.blob.exists()


def _look_up(repo: str, name: str) -> _HubFile:
    parts = re.split(r"[/\\]", name)
    if Path(name).anchor or ".." in parts:
        raise HubFailure(f"{repo} lists a file outside itself: {name!r}.")
    if any(map(is_reserved, parts)):
        raise HubFailure(f"{repo} has {name!r}, and Windows allows no file of that name.")
    found = hf.get_hf_file_metadata(hf.hf_hub_url(repo, name), timeout=30)
    etag, revision = found.etag or "", found.commit_hash or ""  # each becomes part of a path
    if found.size is None or not re.fullmatch(r"[\w-]+ \w+", f"{etag} {revision}"):
        raise HubFailure(f"The hub gave no size, hash or commit for {name} in {repo}.")
    folder = hub_cache() / file_download.repo_folder_name(repo_id=repo, repo_type="model")
    return _HubFile(name, revision, found.size, folder / "blobs" / etag)


def _fetch(repo: str, file: _HubFile, report: Report) -> None:
    class Reporting(io.BufferedWriter):
        def write(self, data: object) -> int:
            written = super().write(data)  # type: ignore[arg-type]
            report(Progress("downloading", file.name, self.tell(), file.size))
            return written

    # http_get refuses a size above its limit. The hash is checked below in any case.
    expected = file.size if file.size <= hf.constants.MAX_HTTP_DOWNLOAD_SIZE else None
    with Reporting(io.FileIO(file.unfinished, "a")) as out:
        if out.tell() < file.size:
            report(Progress("downloading", file.name, out.tell(), file.size))
            file_download.http_get(
                hf.hf_hub_url(repo, file.name, revision=file.commit),
                out,
                resume_size=out.tell(),
                headers=utils.build_hf_headers(),  # type: ignore[attr-defined]
                expected_size=expected,
            )
    if not _intact(file, report):
        file.unfinished.unlink()
        raise HubFailure(f"{file.name} from {repo} does not match its hash. Pull it again.")
    place = _place(file)
    ledger.record(file.unfinished, place)
    place.parent.mkdir(parents=True, exist_ok=True)
    commit(file.unfinished, place)


def _intact(file: _HubFile, report: Report) -> bool:
    """The hub names a large file by its SHA-256, and a small one as git does."""
    expected = file.blob.name
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", expected):  # a mirror's own kind of tag
        return file.unfinished.stat().st_size == file.size
    digest = hashlib.sha256() if len(expected) == 64 else hashlib.sha1(b"blob %d\0" % file.size)
    with file.unfinished.open("rb") as data:
        while block := data.read(2**24):
            digest.update(block)
            report(Progress("verifying", file.name, data.tell(), file.size))
    return digest.hexdigest() == expected


@contextmanager
def explained(repo: str, *, pulling: bool = True) -> Iterator[None]:
    endpoint = hf.constants.ENDPOINT
    try:
        yield
    except errors.GatedRepoError:
        raise InvalidInput(
            f"{repo} is gated. Accept its terms at {endpoint}/{repo}, then set HF_TOKEN or run "
            "'hf auth login'.",
            "model",
        ) from None
    except errors.RepositoryNotFoundError:
        raise NotFound(
            f"The hub has no repo '{repo}'. If it is private, set HF_TOKEN.",
            "model",
            "model_not_found",
        ) from None
    except errors.HfHubHTTPError as error:
        raise HubFailure(
            f"The hub at {endpoint} answered {error.response.status_code} for {repo}. "
            + see("download")
        ) from None
    except errors.OfflineModeIsEnabled:
        lack = f"{repo} is not installed" if pulling else "That needs the hub"
        raise HubFailure(f"{lack}, and HF_HUB_OFFLINE keeps us offline.") from None
    except (httpx2.HTTPError, OSError) as error:
        later = "pull again later: it continues where it stopped" if pulling else "try again later"
        raise HubFailure(
            f"The connection to {endpoint} failed while fetching {repo} ({type(error).__name__}). "
            f"If you are offline, {later}. {see('download')}"
        ) from None
