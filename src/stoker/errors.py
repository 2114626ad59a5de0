"""Stoker's exceptions. Each message says what happened, with the numbers, and what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn


class StokerError(Exception):
    """An error that the user can act on. It is shown without a traceback."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause} {remedy}".strip())


class UsageError(StokerError):
    """The command line, its config file or the environment is wrong."""


class CheckpointError(StokerError):
    """A model's files are missing, damaged or of a kind that Stoker cannot run."""


class WillNotFit(StokerError):
    """The model and its KV cache do not fit in memory. Raised before any weight is read."""


class RequestError(StokerError):
    """An error that fails one request only. `param` names the field at fault.

    Each subclass sets the HTTP status, and may set the `type` of the error body.
    """

    status = 400
    error_type = "BadRequestError"

    def __init__(self, cause: str, remedy: str = "", *, param: str | None = None) -> None:
        super().__init__(cause, remedy)
        self.param = param


class MalformedRequest(RequestError):
    """The body is not valid JSON, or does not match the route's schema."""

    error_type = "Bad Request"


class ContextExceeded(RequestError):
    """The prompt and the requested output are longer than `max_model_len`."""


class Unauthorized(RequestError):
    """The API key is missing or wrong."""

    status = 401


class Forbidden(RequestError):
    """The request's origin or host is not allowed."""

    status = 403
    error_type = "PermissionDeniedError"


class NotFound(RequestError):
    """The route, the model or the stored response does not exist."""

    status = 404
    error_type = "NotFoundError"


class WrongMethod(RequestError):
    """The route does not take this HTTP method."""

    status = 405


class TimedOut(RequestError):
    """The client was too slow to send its request."""

    status = 408


class TooLarge(RequestError):
    """The request is over a size limit."""

    status = 413


class HeadersTooLarge(RequestError):
    """The request's headers are over the size limit."""

    status = 431


class GenerationFailed(RequestError):
    """The server accepted the request, but could not finish it."""

    status = 500
    error_type = "InternalServerError"


class Unavailable(RequestError):
    """The server is overloaded, starting or stopping. The same request may succeed later."""

    status = 503
    error_type = "ServiceUnavailableError"


class InvalidArgument(StokerError, ValueError):
    """A bad argument to the Python API. It is a ValueError, which vLLM's users catch."""


def describe_lack(name: str) -> str:
    """The message for a part of vLLM that a program asked for, perhaps unaware of Stoker."""
    return f"This is Stoker, not vLLM, and it lacks {name}."


class ExplainsMissingAttributes:
    """A base for the classes that stand in for vLLM's, and have fewer attributes."""

    if not TYPE_CHECKING:  # A type checker would accept any attribute.

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(describe_lack(f"{type(self).__name__}.{name}"))


@contextmanager
def as_invalid_argument(prefix: str = "") -> Iterator[None]:
    """Re-raise errors about a request or a flag as `InvalidArgument`, for the Python API."""
    try:
        yield
    except Unavailable:
        raise
    except (RequestError, UsageError) as error:
        # Drop the traceback: a notebook keeps its last exception, and these frames would keep the
        # input processor's helper processes alive.
        raise InvalidArgument(f"{prefix}{error.with_traceback(None)}") from None
