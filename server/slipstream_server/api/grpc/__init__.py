"""The JetStream-compatible gRPC front end."""
