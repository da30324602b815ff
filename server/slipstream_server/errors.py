"""The ways in which a request can fail. Each front end maps them to its own codes."""


class ServiceError(Exception):
    """The message is for the client, and names the cause."""


class InvalidRequest(ServiceError):
    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class Unauthenticated(ServiceError):
    """The API key is missing or wrong."""


class Overloaded(ServiceError):
    """The queue is full. The same request may succeed later."""


class Unavailable(ServiceError):
    """The server is shutting down, or its engine has failed."""


class GenerationFailed(ServiceError):
    """The request was accepted, and could not be finished."""
