"""OpenAI's API, with the routes that vLLM adds to it."""
