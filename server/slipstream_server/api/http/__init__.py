"""The HTTP app, which has the routes of both OpenAI's and Anthropic's APIs."""
