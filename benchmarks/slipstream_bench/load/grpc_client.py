"""Streamed requests in JetStream's protocol. JetStream itself ignores the fields that we added."""

import contextlib
import json
from collections.abc import AsyncIterator, Sequence

import grpc

from slipstream_bench.load.client import (
    KEY_ADVICE,
    LoadMessage,
    RequestFailed,
    ServedModel,
    Stream,
    TokenCounts,
    Tools,
    check_choices,
    joined,
)
from slipstream_bench.load.draft_counts import DraftCounts
from slipstream_bench.load.workload import Workload
from slipstream_engine.errors import SetupError
from slipstream_protos import jetstream_pb2 as pb
from slipstream_protos import jetstream_pb2_grpc as pb_grpc

SCHEME = "grpc://"
_DESCRIBE_SECONDS = 30


@contextlib.asynccontextmanager
async def connect(url: str, workload: Workload, key: str | None) -> AsyncIterator["GrpcClient"]:
    if workload.api == "chat":
        raise SetupError("JetStream's protocol has no chats; leave out --api chat")
    address = url.removeprefix(SCHEME).rstrip("/")
    async with open_channel(address) as channel:
        yield GrpcClient(channel, address, workload, key)


def open_channel(address: str) -> grpc.aio.Channel:
    """Bypasses any proxy, as the HTTP client does."""
    return grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


class GrpcClient:
    def __init__(
        self, channel: grpc.aio.Channel, address: str, workload: Workload, key: str | None
    ) -> None:
        self._stub = pb_grpc.OrchestratorStub(channel)
        self._address = address
        self._workload = workload
        self._metadata = (("authorization", f"Bearer {key}"),) if key else ()

    async def describe(self, model: str | None) -> ServedModel:
        try:
            reply = await self._stub.Describe(
                pb.DescribeRequest(), metadata=self._metadata, timeout=_DESCRIBE_SECONDS
            )
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise SetupError(f"cannot reach {self._address}: {_cause(error)}") from error
            if self._workload.temperature or self._workload.repetition_penalty:
                raise SetupError("JetStream takes no sampling settings in a request") from error
            return ServedModel(model or "unnamed model", "jetstream", {})
        return ServedModel.from_entry(json.loads(reply.model_json))

    async def draft_counts(self) -> DraftCounts | None:
        return None  # The protocol has no metrics.

    async def send(
        self,
        messages: Sequence[LoadMessage],
        max_tokens: int,
        stream: Stream,
        tools: Tools = (),
        adapter: str | None = None,
    ) -> TokenCounts:
        request = pb.DecodeRequest(max_tokens=max_tokens, **self._workload.request_settings)
        request.lora_adapter_id = adapter or ""
        if len(streams := stream.choices(self._workload.n)) > 1:
            request.num_samples = len(streams)
        if isinstance(prompt := joined(messages), str):
            request.text_content.text = prompt
        else:
            request.token_content.token_ids.extend(prompt)
            request.has_bos = True  # Otherwise the server would add a token to the prompt.
        tokens, usage = 0, None
        call = self._stub.Decode(request, metadata=self._metadata)
        try:
            async for reply in call:
                for own, sample in zip(streams, reply.stream_content.samples, strict=False):
                    if sample.token_ids:
                        tokens += len(sample.token_ids)
                        own.add(sample.text)
                    own.reached_limit |= sample.finish_reason == pb.FINISH_REASON_LENGTH
                if reply.HasField("usage"):
                    usage = reply.usage
        except grpc.aio.AioRpcError as error:
            raise RequestFailed(error.code().name, _cause(error)) from error
        finally:
            call.cancel()
        if not tokens:
            raise RequestFailed("broken stream", "it ended without a token")
        check_choices(streams)
        if usage is None:
            return TokenCounts(None, None, tokens)
        return TokenCounts(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)


def _cause(error: grpc.aio.AioRpcError) -> str:
    needs_key = error.code() == grpc.StatusCode.UNAUTHENTICATED
    return f"{KEY_ADVICE}. It says: " * needs_key + (error.details() or "")
