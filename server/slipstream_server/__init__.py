"""The front ends, the service that they share, and the orchestrator."""

__all__: list[str] = []
