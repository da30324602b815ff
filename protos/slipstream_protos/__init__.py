"""The gRPC protocol. `make protos` regenerates the modules from the .proto files."""

__all__ = ["jetstream_pb2", "jetstream_pb2_grpc", "multi_lora_pb2", "multi_lora_pb2_grpc"]
