"""google-jetstream's own stubs against a running server, given its address.

It needs `pip install grpcio protobuf` and `pip install --no-deps google-jetstream==0.2.2`.
"""

import sys

import grpc
from jetstream.core.proto import jetstream_pb2 as pb
from jetstream.core.proto.jetstream_pb2_grpc import OrchestratorStub

stub = OrchestratorStub(grpc.insecure_channel(sys.argv[1]))


def decode(**fields):
    request = pb.DecodeRequest(session_cache="old", priority=1, **fields)
    samples = [reply.stream_content.samples[0] for reply in stub.Decode(request, timeout=60)]
    return "".join(x.text for x in samples), [token for x in samples for token in x.token_ids]


assert stub.HealthCheck(pb.HealthCheckRequest(), timeout=60).is_live
text, ids = decode(text_content={"text": "The capital of France is"}, max_tokens=8)
assert text and ids
print(repr(text), ids)
text, ids = decode(token_content={"token_ids": ids}, max_tokens=8)
assert ids and not text
print(ids)
