"""gRPC's reflection service."""

from collections.abc import Iterable
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha import reflection  # type: ignore[import-untyped]


class _PoolWithMethods:
    """The protocol lets a client ask for a method's file, which protobuf's pool cannot find."""

    def __getattr__(self, name: str) -> Any:
        return getattr(descriptor_pool.Default(), name)

    def FindFileContainingSymbol(self, symbol: str) -> Any:
        try:
            return self.FindMethodByName(symbol).containing_service.file
        except KeyError:
            return descriptor_pool.Default().FindFileContainingSymbol(symbol)


def add_reflection(server: grpc.aio.Server, services: Iterable[str]) -> None:
    names = [*services, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server, _PoolWithMethods())
