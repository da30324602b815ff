"""/v1/embeddings."""

import uuid
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field
from starlette.responses import Response

from slipstream_server.api.json_responses import json_response
from slipstream_server.api.openai.requests import one_prompt_or_many
from slipstream_server.api.openai.unsupported_keys import IN_AN_EMBEDDING
from slipstream_server.service.embeddings import embed
from slipstream_server.service.request_log import name_reply
from slipstream_server.service.request_model import RequestModel, parse
from slipstream_server.service.sampling_params import SamplingParams
from slipstream_server.service.service import Service


class EmbeddingBody(RequestModel):
    unsupported_keys = IN_AN_EMBEDDING

    model: str | None = None
    input: Annotated[list[Any], BeforeValidator(one_prompt_or_many)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    add_special_tokens: bool = True
    # `SamplingParams` checks these three.
    priority: int | None = None
    cache_salt: str | None = None
    user: Any = None


async def create(service: Service, body: EmbeddingBody) -> Response:
    params = parse(SamplingParams, body.model_dump(include={"priority", "cache_salt", "user"}))
    vectors, usage = await embed(
        service,
        body.input,
        params,
        body.model,
        dimensions=body.dimensions,
        add_special_tokens=body.add_special_tokens,
    )
    name_reply(reply_id := f"embd-{uuid.uuid4().hex}")

    def item(index: int, vector: NDArray[np.float32]) -> msgspec.Raw:
        """One is encoded at a time, since Python's floats take eight times the memory."""
        # msgspec writes bytes in base64.
        values = (
            vector.tolist() if body.encoding_format == "float" else vector.astype("<f4").tobytes()
        )
        content = {"object": "embedding", "index": index, "embedding": values}
        return msgspec.Raw(msgspec.json.encode(content))

    def reply() -> Response:
        return json_response(
            {
                "id": reply_id,
                "object": "list",
                "model": service.name_in_reply(body.model),
                "data": [item(index, vector) for index, vector in enumerate(vectors)],
                "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), usage.prompt_tokens),
            }
        )

    return await service.threads.run(reply)
