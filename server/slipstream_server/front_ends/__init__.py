"""The processes that face clients."""
