"""Downloads named files from the Hugging Face hub, or finds them in its cache."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.models.folder import MORE_TEMPLATES, presets


def download(model: str, names: Sequence[str], revision: str | None) -> Path:
    """Returns the snapshot's folder, which is named for its commit. Missing files are skipped."""
    if "chat_template.jinja" in names:
        names = [*names, *MORE_TEMPLATES]
    # Progress bars are for a terminal, and would litter a log.
    bars = contextlib.nullcontext if sys.stderr.isatty() else disable_progress_bars
    try:
        with bars():
            return Path(_snapshot(model, list(names), revision))
    except hub_errors.GatedRepoError as error:
        raise SetupError(
            f"{model} is gated: accept its licence on huggingface.co, and set HF_TOKEN; "
            "`plan` and --load-format dummy also take a preset (see `slipstream plan --help`)"
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise SetupError(f"{model} has no branch, tag or commit {revision!r}") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise SetupError(
            f"{model!r} is neither a folder nor a model on the Hugging Face hub "
            f"(a private model needs HF_TOKEN), nor a preset ({', '.join(presets())})"
        ) from error
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise SetupError(
            f"{model!r} is not a folder, and could not be downloaded: {first_line(error)}"
        ) from error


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
