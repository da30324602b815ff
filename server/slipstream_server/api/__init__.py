"""The front-end process, which serves OpenAI over HTTP and JetStream over gRPC."""
