"""`slipstream-bench qualify`: stages that check that a machine serves correctly, and time it."""
