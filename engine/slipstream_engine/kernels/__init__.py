"""The operations that a device may implement for itself, and their XLA references."""
