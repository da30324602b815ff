"""Downloads named files from the Hugging Face hub, or finds them in its cache."""

import contextlib
import errno
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.models.folder import MORE_TEMPLATES, presets

log = logging.getLogger(__name__)

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)


def download(
    model: str,
    names: Sequence[str],
    revision: str | None,
    is_enough: Callable[[Path], bool] = lambda folder: False,
    *,
    has_presets: bool = True,
) -> Path:
    """Returns the snapshot's folder, which is named for its commit. Missing files are skipped.

    If the download fails, a snapshot that was cached before is used if it `is_enough`.
    """
    if "chat_template.jinja" in names:
        names = [*names, *MORE_TEMPLATES]
    # Progress bars are for a terminal, and would litter a log.
    bars = contextlib.nullcontext if sys.stderr.isatty() else disable_progress_bars
    usable = None
    try:
        if (cached := _cached(model, revision)) and is_enough(cached):
            usable = cached
        with bars():
            return Path(_snapshot(model, list(names), revision))
    except hub_errors.RevisionNotFoundError as error:
        raise SetupError(f"{model} has no branch, tag or commit {revision!r}") from error
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        # The client reports most failures as a file that is not in its cache.
        is_wrapped = isinstance(error, hub_errors.LocalEntryNotFoundError)
        cause = (is_wrapped and error.__cause__) or error
        if not usable:
            raise SetupError(explain(model, cause, has_presets)) from cause
        listed = listed_files(model, usable).keys() & names
        lacking = ", ".join(sorted(x for x in listed if not (usable / x).exists()))
        without = f", without {lacking}" if lacking else ""
        log.warning("%s. Using the cached copy%s.", explain(model, cause, has_presets), without)
        return usable


def listed_files(model: str, snapshot: Path) -> dict[str, int]:
    """The size of each file that the hub has for a snapshot, if the cache has kept their list."""
    try:
        tree = huggingface_hub.get_cached_repo_tree(model, revision=snapshot.name)
    except hub_errors.CachedRepoTreeNotFoundError:
        return {}
    return {file.path: file.size for file in tree}


def explain(model: str, error: BaseException, has_presets: bool) -> str:
    """The cause of a failed download, and what to do."""
    unknown = (
        f"{model!r} is neither a folder nor a model on the Hugging Face hub "
        "(a private model needs HF_TOKEN)"
    ) + f", nor a preset ({', '.join(presets())})" * has_presets
    if isinstance(error, hub_errors.HFValidationError):
        return unknown
    if isinstance(error, hub_errors.HfHubHTTPError):
        return _explain_answer(model, error, has_presets) or unknown
    failed = f"{model!r} is not a folder, and could not be downloaded"
    if isinstance(error, hub_errors.OfflineModeIsEnabled):
        return f"{failed}, since HF_HUB_OFFLINE is set; unset it to fetch what the cache lacks"
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return (
            f"{model} cannot be stored in {huggingface_hub.constants.HF_HUB_CACHE} "
            f"({error.strerror}); set HF_HUB_CACHE to a folder with room that you may write to"
        )
    return (
        f"{failed} from {huggingface_hub.constants.ENDPOINT} ({first_line(error)}); "
        "check the connection, and HTTPS_PROXY and HF_ENDPOINT if they are set"
    )


def _explain_answer(model: str, error: hub_errors.HfHubHTTPError, has_presets: bool) -> str | None:
    status, said = error.response.status_code, " ".join((error.server_message or "").split())[:300]
    answer = f"the hub answered {status} for {model}" + (f" ({said})" if said else "")
    has_token = "authorization" in error.response.request.headers
    # The hub also answers 401 for a model that it hides, but never to a valid token.
    if status == 401 and has_token:
        return (
            f"{answer}, so the token is expired or not valid: put a new one in HF_TOKEN, or run "
            "`hf auth login`. Unless the model is gated or private, it needs none: "
            "HF_HUB_DISABLE_IMPLICIT_TOKEN=1 leaves it out"
        )
    if isinstance(error, hub_errors.GatedRepoError):
        other = "; `plan` and --load-format dummy also take a preset (see `slipstream plan --help`)"
        return (
            f"{model} is gated: accept its licence on huggingface.co, and set HF_TOKEN"
            f"{f' (the hub says: {said})' if said and has_token else ''}{other * has_presets}"
        )
    if isinstance(error, hub_errors.RepositoryNotFoundError):
        return None
    if status == 429:
        wait = error.response.headers.get("Retry-After", "")
        when = f"in {wait} s" if wait.isdecimal() else "in a few minutes"
        higher = "" if has_token else ", or set HF_TOKEN for a higher limit"
        return f"{answer}, since it limits the rate of requests: try again {when}{higher}"
    if status in (401, 403) and type(error) is hub_errors.HfHubHTTPError:
        return (
            f"{answer}: set HF_TOKEN to a token that may read it. A fine-grained token needs read "
            "access to this repository or to gated ones, at huggingface.co/settings/tokens"
        )
    return f"{answer}, so it is down: try again later" if status >= 500 else answer


def _cached(model: str, revision: str | None) -> Path | None:
    try:
        return Path(
            huggingface_hub.snapshot_download(model, revision=revision, local_files_only=True)
        )
    except hub_errors.IncompleteSnapshotError as error:
        return Path(error.snapshot_path)
    except hub_errors.LocalEntryNotFoundError:
        return None


def _snapshot(model: str, names: list[str], revision: str | None) -> str:
    try:
        return huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=names)
    except hub_errors.LocalEntryNotFoundError as error:
        # A mirror may list a branch's newest commit before it has that commit's files.
        cause = error.__cause__
        is_404 = isinstance(cause, hub_errors.HfHubHTTPError) and cause.response.status_code == 404
        if not (is_404 and (commit := _commit_of_files(model, names, revision))):
            raise
    return huggingface_hub.snapshot_download(model, revision=commit, allow_patterns=names)


def _commit_of_files(model: str, names: list[str], revision: str | None) -> str | None:
    """The commit that transformers would load, since it requests each file by name."""
    for name in names:
        with contextlib.suppress(hub_errors.EntryNotFoundError):
            file = huggingface_hub.hf_hub_download(model, name, revision=revision)
            return Path(file).parents[name.count("/")].name
    return None
