"""Downloads from the Hugging Face hub, or finds in its cache, only the files that are named."""

from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from slipstream_engine.checkpoints.folder import presets
from slipstream_engine.errors import SetupError, first_line


def download(model: str, names: Sequence[str], revision: str | None) -> Path:
    """The snapshot's folder, which is named for its commit. Files that it lacks are left out."""
    if "chat_template.jinja" in names:
        names = [*names, "additional_chat_templates/tool_use.jinja"]
    try:
        folder = huggingface_hub.snapshot_download(
            model, revision=revision, allow_patterns=list(names)
        )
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
    return Path(folder)
