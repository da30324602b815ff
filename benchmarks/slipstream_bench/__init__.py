"""The load generator, and what turns its results into tables."""

__all__: list[str] = []
