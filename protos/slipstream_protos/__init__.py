"""The gRPC protocol. `make protos` regenerates the modules from the .proto file."""

__all__ = ["jetstream_pb2", "jetstream_pb2_grpc"]
