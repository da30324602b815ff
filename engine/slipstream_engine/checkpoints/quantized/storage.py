"""Works out, from a config alone, how each matrix is stored and which recipe will hold it."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from slipstream_engine.checkpoints.quantized import awq, compressed_tensors, fp8, gptq, mxfp4
from slipstream_engine.checkpoints.quantized.scheme import Method, Module, Scheme
from slipstream_engine.checkpoints.tensors import matrix_keys, recipe_key
from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import (
    EXPERT_ROLES,
    LOOKED_UP,
    OUTSIDE_LAYERS,
    ModelConfig,
    layer_of,
    role_of,
)
from slipstream_engine.models.families import read_config
from slipstream_engine.models.folder import config_file, read_json, read_text
from slipstream_engine.models.recipes import GATING_ROLES, recipe_for
from slipstream_engine.options import Quantization
from slipstream_engine.quantization import INT4_GROUPS, Recipe

# By quant_method.
_METHODS: dict[str, Callable[[dict[str, Any]], Method]] = {
    "compressed-tensors": compressed_tensors.read_method,
    "awq": awq.read_method,
    "gptq": gptq.read_method,
    "fp8": fp8.read_method,
    "mxfp4": mxfp4.read_method,
}
_KEYS = ("quantization_config", "compression_config")  # The second is the older name.
# The kernels multiply these as one matrix, so they have one recipe.
_FUSED_WITH = {"up": "gate", "expert_up": "expert_gate"}


@dataclass(frozen=True, kw_only=True)
class Storage:
    method: str
    schemes: Mapping[str, Scheme]  # Of the quantized matrices, by plain name.
    # The roles that are served unquantized, and that the files may have in either form.
    either_form: tuple[str, ...]
    # As in `ModelConfig.stored_recipes`. Matrices with no entry are converted as they load.
    recipes: Mapping[str, Recipe]
    converts: bool
    fixes_all: bool  # Whether --quantization is left nothing to choose.
    unapplied: tuple[str, ...]

    def quantization(self, asked: Quantization) -> Quantization:
        """The recipe of what is converted, or else the one that is nearest to what is kept."""
        if self.converts:
            return "int8" if asked == "none" else asked
        if not self.fixes_all:
            return asked
        return "int4" if any(x in INT4_GROUPS for x in self.recipes.values()) else "int8"

    def describe(self, config: ModelConfig, quantization: Quantization) -> str:
        fates: Counter[str] = Counter()
        for name in (name for name, shape in config.tensors().items() if shape[1:]):
            role, scheme = role_of(name), self.schemes.get(name)
            recipe = recipe_for(config, name, quantization)
            if not scheme or role in self.either_form:
                fates["left unquantized" if recipe == "none" else f"quantized to {recipe}"] += 1
            elif _kept_as(config, name, scheme) == recipe:
                fates[f"kept as {scheme}"] += 1
            else:
                fates[f"converted from {scheme} to {recipe.replace('none', 'floats')}"] += 1
        counts = ", ".join(f"{count:,} {fate}" for fate, count in fates.most_common())
        notes = [f"Matrices of this {self.method} checkpoint: {counts}"]
        if self.fixes_all:
            notes.append("--quantization changes none of them")
        if self.unapplied:
            notes.append(f"its quantization of {' and '.join(self.unapplied)} is not applied")
        return "; ".join(notes)


def read_storage(source: Path, model: Path) -> Storage | None:
    """From the quantization_config of `source`, if it has one, and the rest of `model`'s config."""
    files = config_file(source), config_file(model)
    return _read_storage(files[0], model, texts=tuple(map(read_text, files)))


@functools.lru_cache(maxsize=4)  # Experts have thousands of names to match, and many callers ask.
def _read_storage(path: Path, model: Path, texts: tuple[str, ...]) -> Storage | None:
    """`texts` is there so that an edited file is read again."""
    config, content = read_config(model), read_json(path)
    places = (x for x in (content, content.get("text_config")) if isinstance(x, dict))
    key, given = next(((x, each[x]) for each in places for x in _KEYS if each.get(x)), ("", None))
    if not given:
        return None
    name = given.get("quant_method") if isinstance(given, dict) else None
    if not (read_method := _METHODS.get(name := str(name or "missing").lower())):
        raise SetupError(
            f"{path}: the quant_method of {key} is {name}, and only {', '.join(_METHODS)} are "
            "supported; give the original model, with --quantization"
        )
    try:
        return _storage(name, read_method(given), config)
    except (msgspec.ValidationError, ValueError, re.error) as error:
        cause = f"{error.pattern!r} is no regex ({error})" if isinstance(error, re.error) else error
        raise SetupError(f"{path}: {key} ({name}): {cause}") from error


def _storage(name: str, method: Method, config: ModelConfig) -> Storage:
    if name == "mxfp4" and config.family != "gpt_oss":
        raise ValueError(f"it is supported only for gpt-oss, and this model is {config.family}")
    # Some libraries skip these without saying so, and a router is not always a Linear.
    either_form = GATING_ROLES if method.fixes_head else (*GATING_ROLES, "head")
    schemes, wanted = {}, defaultdict(set)
    for plain, module in _modules(config):
        role, kept = role_of(plain), None
        if scheme := method.scheme_of(module):
            _check_storable(config, role, scheme)
            schemes[plain], kept = scheme, _kept_as(config, plain, scheme)
        wanted[_fused_key(plain)].add(kept if scheme and role not in either_form else "none")
    recipes: dict[str, Recipe] = {}
    keys = matrix_keys(config)
    # With no quantized matrix, as when only the KV cache is, it is a model like any other.
    is_plain = all(each == {"none"} for each in wanted.values())
    for key in () if is_plain else keys:
        recipe, *others = each = wanted[_fused_key(key)]
        if "none" in each:
            recipes |= {} if method.only_experts else {key: "none"}
        elif recipe and not others:
            recipes[key] = recipe
    extras = {"activations": method.activations, "the KV cache": method.kv_cache}
    return Storage(
        method=name,
        schemes=schemes,
        either_form=either_form,
        recipes=recipes,
        converts=not (is_plain or method.only_experts) and len(recipes) < len(keys),
        fixes_all=len(recipes) == len(keys),
        unapplied=tuple(what for what, is_quantized in extras.items() if is_quantized),
    )


def _check_storable(config: ModelConfig, role: str, scheme: Scheme) -> None:
    if role not in EXPERT_ROLES or not (config.experts and config.experts.transposed):
        return
    if scheme.layout != "mxfp4":
        raise ValueError(f"the experts of {config.family} can be MXFP4 or floats, but not {scheme}")
    if (inputs := config.shape_of(role, 0)[1]) % scheme.group:
        raise ValueError(f"the experts' {inputs} inputs do not fill blocks of {scheme.group}")


def _kept_as(config: ModelConfig, name: str, scheme: Scheme) -> Recipe | None:
    role = role_of(name)
    recipe = scheme.recipe(config.shape_of(role, layer_of(name))[1])
    # The kernels cannot look up a row in four bits.
    return None if role in LOOKED_UP and recipe in INT4_GROUPS else recipe


def _fused_key(name: str) -> str:
    key, role = recipe_key(name), role_of(name)
    return key.removesuffix(role) + _FUSED_WITH.get(role, role)


def _modules(config: ModelConfig) -> Iterator[tuple[str, Module]]:
    """Each matrix, by plain name."""
    spellings = list(config.expert_spellings)
    # Where a family's release stacks its experts, quantizers give each a module of its own.
    spellings.sort(key=lambda spelling: "{expert}" not in spelling.get("expert_down", ""))
    for key in matrix_keys(config):
        role, layer = role_of(key), layer_of(key)
        published, *others = (x.get(role) or config.tensor_names[role] for x in spellings)
        module = Module((), "outer" if role in OUTSIDE_LAYERS else "linear")
        if role in (*LOOKED_UP, "head"):
            module = Module((), "head" if role == "head" else "embedding")
        elif role in EXPERT_ROLES:
            module = Module((), "linear" if "{expert}" in published else "stack")
            # transformers has one module for all of a layer's experts.
            others = [x.partition(".experts.")[0] + ".experts" for x in (published, *others)]
        forms = [x.removesuffix(".weight") for x in dict.fromkeys((published, *others))]
        if config.pooling:  # It may have been quantized as the bare decoder.
            forms += [form.removeprefix("model.") for form in forms]
        if config.family.endswith("_text"):  # It may sit beside a vision tower.
            forms += [
                wrapped
                for form in forms
                for wrapped in (f"language_model.{form}", form.replace(".", ".language_model.", 1))
            ]
        for expert, plain in enumerate(config.plain_names(role, layer)):
            names = tuple(form.format(layer=layer, expert=expert) for form in forms)
            yield plain, module._replace(names=names)
