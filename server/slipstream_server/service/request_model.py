"""The base class of every request body, and the function that parses one."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, ValidationError, model_validator

from slipstream_server.config.caps import DEFAULT_CAPS, Caps
from slipstream_server.errors import InvalidRequest
from slipstream_server.service.json_shape import check_shapes
from slipstream_server.service.surrogates import repair_json, repair_value
from slipstream_server.service.unknown_keys import UnsupportedKey, UnsupportedKeyError, check_keys


class RequestModel(BaseModel):
    """A null counts as an absent key, and `check_keys` handles any key that is not a field.

    Declare lists as `fail_fast`, or pydantic builds an error for each wrong item of a long list.
    Validators find the server's `Caps` in `info.context`.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    unsupported_keys: ClassVar[Mapping[str, UnsupportedKey]] = {}
    is_closed: ClassVar[bool] = False  # Whether to refuse every unknown key.

    @classmethod
    @functools.cache
    def known_keys(cls) -> frozenset[str]:
        aliases = [field.validation_alias or name for name, field in cls.model_fields.items()]
        spellings = (x.choices if isinstance(x, AliasChoices) else [x] for x in aliases)
        return frozenset(str(key) for keys in spellings for key in keys)

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("must be a JSON object")
        given = {key: _int_if_whole(value) for key, value in data.items() if value is not None}
        # A body that allows extra keys is parsed a second time, and they are checked then.
        if cls.model_config.get("extra") != "allow":
            check_keys(given, cls.known_keys(), cls.unsupported_keys, closed=cls.is_closed)
        return given


def _int_if_whole(value: Any) -> Any:
    """Sliders and config files write 40 as 40.0."""
    is_whole = isinstance(value, float) and abs(value) < 2**53 and value % 1 == 0
    return int(value) if is_whole else value


Parsed = TypeVar("Parsed", bound=RequestModel)


def parse(
    kind: type[Parsed], source: bytes | Mapping[str, Any], caps: Caps = DEFAULT_CAPS
) -> Parsed:
    """`source` is JSON text, or the same data as Python objects."""
    try:
        if isinstance(source, bytes):
            check_shapes([source], caps)
            text = repair_json(source.removeprefix(b"\xef\xbb\xbf"))
            return kind.model_validate_json(text, context=caps)
        return kind.model_validate(repair_value(dict(source), caps.max_json_depth), context=caps)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"])) or None
        if isinstance(refused := first.get("ctx", {}).get("error"), UnsupportedKeyError):
            param = f"{param}.{refused.key}" if param else refused.key
            raise InvalidRequest(f"{param} {refused}", param=param, code="unsupported") from None
        reason = first["msg"].removeprefix("Value error, ")
        message = f"{param or 'request body'}: {reason}"
        raise InvalidRequest(message, param=param, reason=first["type"]) from None
