"""Fetches a checkpoint's files from the Hugging Face Hub, one at a time and all from one commit.

The cache comes first, so a model that has been used before opens with no request. Which optional files exist is
taken from the commit's file list, because a failed download does not tell a missing file from a failing mirror.
"""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import HfApi, cached_assets_path, errors, hf_hub_download, try_to_load_from_cache

from thermo_engine.checkpoint.adapter import ADAPTER_CONFIG
from thermo_engine.checkpoint.config import one_line
from thermo_engine.checkpoint.families import suggest_known
from thermo_engine.checkpoint.source import Source, files_in
from thermo_engine.errors import InputError, ThermoError, option

_CONFIGS = ("config.json", ADAPTER_CONFIG)
_TIMEOUT_SECONDS = 15
_DISK_ERRORS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EFBIG,
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOTDIR,
    errno.EEXIST,
)


def hub_source(repo: str, revision: str | None) -> Source:
    config = next(filter(None, (_cached(repo, file, revision) for file in _CONFIGS)), None)
    reached = config is None
    if config is None:
        commit, files = _list_files(repo, revision)
        if not (first := next((file for file in _CONFIGS if file in files), None)):
            return Source(repo, commit, files, Path)  # Nothing is fetched from a source without a config.
        # Downloading by branch name is what makes the cache remember the branch's commit.
        config = _download(repo, first, revision)
    commit = config.parent.name

    def fetch(file: str) -> Path:
        nonlocal reached
        if path := _cached(repo, file, commit):
            return path
        if not reached:
            _list_files(repo, revision)  # With no network this fails at once, where a download would retry for long.
            reached = True
        return _download(repo, file, commit)

    return Source(repo, commit, _files_of_snapshot(repo, revision, config.parent), fetch)


def _files_of_snapshot(repo: str, revision: str | None, snapshot: Path) -> frozenset[str]:
    with suppress(OSError, ValueError, TypeError):
        return frozenset(json.loads(_saved_list(repo, snapshot.name).read_text(encoding="utf-8")))
    try:
        commit, files = _list_files(repo, revision)  # The branch comes first: some mirrors cannot list a commit.
        return files if commit == snapshot.name else _list_files(repo, snapshot.name)[1]
    except ThermoError:
        return files_in(snapshot)  # Another program filled the cache, and the Hub cannot be asked.


def _list_files(repo: str, revision: str | None) -> tuple[str, frozenset[str]]:
    with _explained(repo, revision):
        info = HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
    commit, files = str(info.sha), sorted(file.rfilename for file in info.siblings or [] if "/" not in file.rfilename)
    with suppress(OSError, ValueError):  # A read-only or damaged cache only costs this request again.
        _saved_list(repo, commit).write_text(json.dumps(files), encoding="utf-8")
    return commit, frozenset(files)


def _saved_list(repo: str, commit: str) -> Path:
    return cached_assets_path("thermo-engine", namespace=repo, subfolder=commit) / "files.json"


def _cached(repo: str, file: str, revision: str | None) -> Path | None:
    with _explained(repo, revision):
        path = try_to_load_from_cache(repo, file, revision=revision)
    return Path(path) if isinstance(path, str) else None


def _download(repo: str, file: str, revision: str | None) -> Path:
    with _explained(repo, revision):
        return Path(hf_hub_download(repo, file, revision=revision))


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client lets through the errors of whichever HTTP library it is built on.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        raise _explain(cause or error, repo, revision) from error


def _explain(error: BaseException, repo: str, revision: str | None) -> ThermoError:
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return InputError(f"{repo} is gated; ask for access at https://huggingface.co/{repo}, then `hf auth login`.")
    if isinstance(error, errors.DisabledRepoError):
        return InputError(f"{repo} has been disabled on the Hub; use another model, or a local folder.")
    if status == 429:
        return ThermoError(
            f"The Hub is limiting requests (HTTP 429), and {repo} is not fully cached; wait, or run `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(
            f"{repo} has no revision {revision!r}; give {option('revision')} a branch, tag or commit that exists."
        )
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return InputError(
            f"{repo!r} is neither a folder nor a model that the Hub will serve{f' (HTTP {status})' if status else ''}; "
            f"check the spelling, or run `hf auth login` if it is private.{suggest_known(repo)}"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return ThermoError(f"{repo} is not fully cached and HF_HUB_OFFLINE is set; unset it, or give a local folder.")
    # The client also raises OSError, with no errno, for a download that is cut short and for a proxy's odd reply.
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return ThermoError(
            f"{repo} could not be saved ({one_line(error)}); free some space or move HF_HOME, and retry."
        )
    cause = f"HTTP {status}" if status else one_line(error)
    return ThermoError(
        f"{repo} is not fully cached and the Hub cannot be reached ({cause}); "
        "check the network and retry, or give a local folder."
    )
