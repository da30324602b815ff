"""A replica: one process that runs an orchestrator and an executor on devices of its own."""
