"""Fetches one pinned file of a data set from the Hugging Face Hub, or finds it in the cache."""

from pathlib import Path

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from thermo_engine.checkpoint.fields import one_line
from thermo_engine.errors import InputError, ThermoError

_TIMEOUT_SECONDS = 15


def fetch(repo: str, file: str, revision: str) -> Path:
    if isinstance(cached := try_to_load_from_cache(repo, file, revision=revision, repo_type="dataset"), str):
        return Path(cached)
    try:
        # With no network this fails at once, where a download would retry for long.
        get_hf_file_metadata(hf_hub_url(repo, file, revision=revision, repo_type="dataset"), timeout=_TIMEOUT_SECONDS)
        return Path(hf_hub_download(repo, file, revision=revision, repo_type="dataset"))
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repo} is gated; accept its terms at https://huggingface.co/datasets/{repo}, then run `hf auth login` "
            f"or set HF_TOKEN. If you have {file} already, give it with --data FILE"
        ) from error
    except Exception as error:  # The client lets through the errors of whichever HTTP library it is built on.
        cause = f"HTTP {error.response.status_code}" if isinstance(error, errors.HfHubHTTPError) else one_line(error)
        raise ThermoError(
            f"the data set {repo} could not be fetched from the Hub ({cause}); "
            f"check the network and retry, or give a copy of its {file} with --data FILE"
        ) from error
