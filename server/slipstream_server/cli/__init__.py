"""The `slipstream` command: serve, plan, convert, doctor and chat."""
