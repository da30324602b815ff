"""Reads the files that make a decoder an embedding model, as sentence-transformers saves them."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, cast, get_args

import msgspec

from slipstream_engine.contract import Pooling, PoolingMode
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.models.folder import read_json, read_text

MODULES = "modules.json"
_TRANSFORMER, _WHOLE = "sentence_bert_config.json", "config_sentence_transformers.json"
_SERVED = ("Transformer", "Pooling", "Normalize")
# Older versions saved a flag for each mode.
_MODE_OF_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
}
_HIDDEN_STATES = {"method": "forward", "method_output_name": "last_hidden_state"}
_Length = Annotated[int, msgspec.Meta(ge=1)] | None


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The library has moved its classes about. Any other package's is the model's own code."""
        is_known = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_known else self.type


def module_files(folder: Path) -> list[str]:
    """The files that an embedding model is described by, which need not all exist."""
    own = (f"{module.path}/config.json" for module in _modules(folder)[1:] if module.path)
    return [_TRANSFORMER, _WHOLE, *own] if is_embedding_model(folder) else []


def is_embedding_model(folder: Path) -> bool:
    """A reranker has modules too, but it pools nothing, and can be served as a language model."""
    return any(module.kind.endswith("Pooling") for module in _modules(folder))


def as_embedding_model(config: ModelConfig, folder: Path) -> ModelConfig:
    _, pooling, *rest = _served_modules(folder)
    settings = _read(folder / _TRANSFORMER)
    try:
        longest, as_chat = _transformer_settings(settings, folder)
        prompt = _default_prompt(_read(folder / _WHOLE))
        mode = _mode(read_json(folder / pooling.path / "config.json"), config.width, prompt)
        for module in rest:
            names = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
            _refuse_others(_read(folder / module.path / "config.json"), names, "Normalize")
    except (msgspec.ValidationError, ValueError) as error:
        raise SetupError(f"the sentence-transformers files in {folder}: {error}") from error
    return dataclasses.replace(
        config,
        tied_head=True,  # So no head is loaded.
        # That library cuts a longer text short, and here it is refused.
        max_positions=min(config.max_positions, longest or config.max_positions),
        pooling=Pooling(
            mode=mode, dimensions=config.width, normalize=bool(rest), prompt=prompt, as_chat=as_chat
        ),
    )


def _read(path: Path) -> dict[str, Any]:
    return read_json(path, optional=True)


def _modules(folder: Path) -> list[_Module]:
    if not (path := folder / MODULES).is_file():
        return []
    try:
        modules = msgspec.json.decode(read_text(path), type=list[_Module])
    except msgspec.DecodeError as error:
        raise SetupError(f"{path} is no list of modules: {error}") from error
    for module in modules:
        if Path(module.path).is_absolute() or ".." in Path(module.path).parts:
            raise SetupError(f"{path} names a folder outside its own: {module.path}")
    return modules


def _served_modules(folder: Path) -> list[_Module]:
    modules = _modules(folder)
    for index, module in enumerate(modules):
        if (module.kind,) != _SERVED[index : index + 1]:
            raise SetupError(
                f"{folder / MODULES}: module {index}, {module.kind}, is not supported; the modules "
                "must be Transformer, Pooling and perhaps Normalize, in that order"
            )
    if modules[0].path not in ("", "."):
        raise SetupError(f"{folder / MODULES}: the Transformer must be in the model's own folder")
    return modules


def _transformer_settings(settings: dict[str, Any], folder: Path) -> tuple[int | None, bool]:
    """The longest input, and whether a text goes through the chat template."""
    settings.pop("unpad_inputs", None)  # It only saves time.
    # Newer versions keep the length with the tokenizer, where a huge number stands for none.
    given = _read(folder / "tokenizer_config.json").get("model_max_length")
    longest = settings.pop("max_seq_length", None) or (given if isinstance(given, int) else None)
    modalities = msgspec.convert(settings.pop("modality_config", None) or {}, dict[str, Any])
    usual = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
    _refuse_others(settings, usual, "Transformer")
    forms = {"text": _HIDDEN_STATES, "message": _HIDDEN_STATES | {"format": "flat"}}
    _refuse_others(modalities, forms, "modality_config")
    return msgspec.convert(longest, _Length), "message" in modalities


def _default_prompt(settings: dict[str, Any]) -> str:
    if settings.get("truncate_dim"):
        raise ValueError("truncate_dim is not supported; remove it, and ask for dimensions")
    if (name := settings.get("default_prompt_name")) is None:
        return ""
    if str(name) not in (prompts := msgspec.convert(settings.get("prompts", {}), dict[str, str])):
        raise ValueError(f"default_prompt_name is {name!r}, which is not among the prompts")
    return prompts[str(name)]


def _mode(settings: dict[str, Any], width: int, prompt: str) -> PoolingMode:
    flagged = [mode for flag, mode in _MODE_OF_FLAG.items() if settings.pop(flag, False)]
    given = settings.pop("pooling_mode", None) or flagged or "mean"
    modes = given if isinstance(given, list) else [given]
    if modes[1:] or modes[0] not in get_args(PoolingMode):
        known = ", ".join(get_args(PoolingMode))
        raise ValueError(f"pooling_mode {given!r} is not supported, only one of {known}")
    mode = cast(PoolingMode, modes[0])
    if not settings.pop("include_prompt", True) and prompt and mode != "lasttoken":
        raise ValueError("include_prompt false is not supported with a default prompt")
    sizes = dict.fromkeys(("embedding_dimension", "word_embedding_dimension"), width)
    _refuse_others(settings, sizes, "Pooling")
    return mode


def _refuse_others(settings: dict[str, Any], usual: dict[str, Any], owner: str) -> None:
    """Any setting that is on could change the vectors."""
    for key, value in settings.items():
        if value and value != usual.get(key):
            raise ValueError(f"in {owner}, {key}={value!r:.100} is not supported")
