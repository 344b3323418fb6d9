"""Download the files that a model needs into the Hugging Face cache."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, list_repo_files

from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.formats.hub_cache import cache_folder
from oploom.formats.layout import (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    WEIGHT_INDEX,
    WEIGHTS,
    check_listing,
    read_index,
)

_OPTIONAL_FILES = (
    GENERATION_CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)


def download(repo: str, revision: str | None, on_config: Callable[[Path], object]) -> Path:
    """Fetch what the cache lacks. `on_config` gets the folder as soon as config.json is in it."""
    with _explained(repo, revision):
        files = list_repo_files(repo, revision=revision)
    check_listing(repo, files)
    with _explained(repo, revision):
        folder = Path(hf_hub_download(repo, CONFIG, revision=revision)).parent
    on_config(folder)
    if TOKENIZER not in files:
        raise UnsupportedModelError(f"{repo} has no {TOKENIZER}, the only tokenizer format read.")

    def fetch(file: str) -> None:
        if file not in files:
            raise CheckpointError(f"{repo} is incomplete: it has no {file}.")
        with _explained(repo, revision):
            # The folder is named after its commit, which stays put if the branch moves meanwhile.
            hf_hub_download(repo, file, revision=folder.name)

    # The required files come last, so that their presence shows that a download finished.
    for file in files:
        if any(fnmatchcase(file, pattern) for pattern in _OPTIONAL_FILES):
            fetch(file)
    fetch(TOKENIZER)
    if WEIGHTS in files:
        fetch(WEIGHTS)
    else:
        fetch(WEIGHT_INDEX)
        for shard in read_index(folder):
            fetch(shard)
    return folder


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's transports share no narrower base class.
        raise CheckpointError(_explain(error, repo, revision)) from error


def _explain(error: Exception, repo: str, revision: str | None) -> str:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    match error:
        case errors.GatedRepoError():
            return f"{repo} is gated. Ask for access at {constants.ENDPOINT}/{repo}, then {log_in}."
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"{repo} is neither a folder here nor a model on {constants.ENDPOINT}. "
                f"Check the name; if the model is private, {log_in}."
            )
        case errors.RevisionNotFoundError():
            return f"{repo} has no branch, tag or commit called {revision!r}."
        case errors.OfflineModeIsEnabled():
            return f"{repo} is not fully downloaded, and HF_HUB_OFFLINE forbids using the network."
        case errors.HfHubHTTPError(response=response):
            refused = response.status_code in (401, 403)
            remedy = f"If it needs an account, {log_in}." if refused else "Try again later."
            return f"{constants.ENDPOINT} answered HTTP {response.status_code} for {repo}. {remedy}"
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return (
                f"The disk is too full to download {repo} into {cache_folder()}. "
                "Free some space, or set HF_HOME to a folder on another disk."
            )
        case OSError(errno=errno.EACCES | errno.EPERM | errno.EROFS | errno.ENOTDIR):
            return (
                f"Cannot download {repo} into {cache_folder()}: {error.strerror}. "
                "Set HF_HOME to a folder that you can write to."
            )
    cause = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
    return (
        f"Cannot download {repo} from {constants.ENDPOINT} ({cause}). "
        "Check the network connection and try again; finished files are kept."
    )
