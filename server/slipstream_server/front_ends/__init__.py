"""The processes that face clients: one inside the supervisor, or several beside it."""
