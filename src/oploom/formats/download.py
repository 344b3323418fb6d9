"""Download the files that a model needs into the Hugging Face cache."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, model_info

from oploom.errors import CheckpointError, UnsupportedModelError
from oploom.formats.gguf.filenames import choose_model, part_names
from oploom.formats.hub_cache import cache_folder, record_choice
from oploom.formats.layout import (
    CONFIG,
    TOKENIZER,
    WEIGHT_INDEX,
    WEIGHTS,
    check_listing,
    is_gguf_listing,
    optional_files,
    read_index,
)


def download(
    repo: str, revision: str | None, tag: str, on_config: Callable[[Path], object]
) -> Path:
    """Fetch what the cache lacks, and return the model's folder or GGUF file.

    `on_config` gets the folder as soon as config.json is in it.
    """
    with _explained(repo, revision):
        # Unlike list_repo_files, this has a timeout and fails at once when there is no network.
        info = model_info(repo, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    files = [file.rfilename for file in info.siblings or ()]
    folder: Path | None = None

    def fetch(*wanted: str) -> Path:
        nonlocal folder
        if absent := set(wanted).difference(files):
            raise CheckpointError(f"{repo} is incomplete: it has no {min(absent)}.")
        with _explained(repo, revision):
            for file in wanted:
                # The folder is named after its commit, which stays put if the branch moves.
                pinned = folder.name if folder else revision
                path = hf_hub_download(repo, file, revision=pinned, cache_dir=cache_folder())
                folder = Path(path).parents[file.count("/")]
        assert folder
        return folder

    if tag or is_gguf_listing(files):
        first = choose_model(repo, files, tag, f"Write {repo}:TYPE or {repo}:FILE for one")
        path = fetch(*part_names(first)) / first
        record_choice(repo, revision, tag, path)
        return path

    check_listing(repo, files)
    on_config(fetch(CONFIG))
    if TOKENIZER not in files:
        raise UnsupportedModelError(f"{repo} has no {TOKENIZER}, the only tokenizer format read.")
    # The required files come last, so that their presence shows that a download finished.
    fetch(*optional_files(files), TOKENIZER)
    return fetch(WEIGHTS) if WEIGHTS in files else fetch(*read_index(fetch(WEIGHT_INDEX)))


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's transports share no narrower base class.
        raise CheckpointError(_explain(error, repo, revision)) from error


def _explain(error: Exception, repo: str, revision: str | None) -> str:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    match error:
        case errors.LocalEntryNotFoundError(__cause__=Exception() as reason):
            return _explain(reason, repo, revision)  # The client wraps even a refusal in this.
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
    cause = str(error).partition("\n")[0] or type(error).__name__
    return (
        f"Cannot download {repo} from {constants.ENDPOINT} ({cause}). "
        "Check the name and the network connection, then try again; finished files are kept."
    )
