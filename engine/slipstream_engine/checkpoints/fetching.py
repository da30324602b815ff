"""Names and downloads the large files of a model that `find_model` has found."""

from pathlib import Path

from huggingface_hub import is_offline_mode

from slipstream_engine.checkpoints import converted, hub
from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.checkpoints.peft_files import WEIGHTS
from slipstream_engine.checkpoints.safetensors_files import INDEX, SINGLE, weight_files
from slipstream_engine.errors import SetupError


def weight_locations(checkpoint: Checkpoint) -> list[str]:
    """The weight files, or for Orbax their folder."""
    if checkpoint.format == "huggingface":
        folder = Path(checkpoint.weights)
        return [str(folder / name) for name in weight_files(folder)]
    return [checkpoint.weights + "/weights" * (checkpoint.format == "converted")]


def weights_on_hub(checkpoint: Checkpoint) -> list[str]:
    """The files to download. An index may be stale, so model.safetensors comes first."""
    folder = Path(checkpoint.weights)
    files = weight_files(folder)
    has_single = SINGLE in hub.listed_files(checkpoint.name, folder)
    return [SINGLE] if has_single and SINGLE not in files else files


def fetch_weights(checkpoint: Checkpoint) -> None:
    name, folder = checkpoint.name, Path(checkpoint.weights)
    if checkpoint.format == "config":
        raise SetupError(
            f"{name} is only a config: give a model's folder or hub name, "
            "or pass --load-format dummy for random weights"
        )
    if checkpoint.format != "huggingface":
        return
    files = weight_files(folder)
    if checkpoint.on_hub and not all((folder / file).is_file() for file in files):
        # The folder is named for the commit that gave the config.
        hub.download(name, weights_on_hub(checkpoint), revision=folder.name)
        files = weight_files(folder)
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise SetupError(f"{name} has no {missing[0]}{_why_missing(checkpoint)}")


def fetch_own_adapter(checkpoint: Checkpoint) -> str:
    """Returns the folder. From the hub, the adapter is that of the commit that gave the config."""
    folder = Path(checkpoint.weights)
    if checkpoint.on_hub and not (folder / WEIGHTS).is_file():
        hub.download(checkpoint.name, [WEIGHTS], revision=folder.name)
    return checkpoint.weights


def _why_missing(checkpoint: Checkpoint) -> str:
    folder = Path(checkpoint.weights)
    if checkpoint.on_hub and is_offline_mode():
        return " in the cache, and HF_HUB_OFFLINE is set; unset it to download the weights"
    if (folder / INDEX).exists():
        return f", which its {INDEX} names"
    if any(folder.glob("*.safetensors")):
        return f", and no {INDEX} that names its shards"
    if (folder / converted.part_folder(0)).exists():
        return f", and without {converted.MANIFEST} it is no whole converted checkpoint"
    return "; only safetensors weights can be loaded, and never pickles (.bin, .pt) or GGUF"
