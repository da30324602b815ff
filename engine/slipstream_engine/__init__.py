"""Token ids in, token ids out. The engine knows no request, text or network."""

__all__: list[str] = []
