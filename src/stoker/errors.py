"""Failures that say what happened, with the numbers, and what to do next."""


class StokerError(Exception):
    """A failure that its reader can act on. It is shown as it is, with no traceback."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause} {remedy}".strip())


class UsageError(StokerError):
    """The command line, its config file or the environment is wrong."""


class CheckpointError(StokerError):
    """A model's files are missing, damaged or of a kind that Stoker cannot run."""


class WillNotFit(StokerError):
    """Raised by arithmetic, before any weight is read."""


class RequestError(StokerError):
    """Ends one request and no other. `param` names the field at fault."""

    status = 400
    kind = "BadRequestError"

    def __init__(self, cause: str, remedy: str = "", *, param: str | None = None) -> None:
        super().__init__(cause, remedy)
        self.param = param


class MalformedRequest(RequestError):
    kind = "Bad Request"


class ContextExceeded(RequestError):
    pass


class Unauthorized(RequestError):
    status = 401


class Forbidden(RequestError):
    status = 403
    kind = "PermissionDeniedError"


class NotFound(RequestError):
    status = 404
    kind = "NotFoundError"


class WrongMethod(RequestError):
    status = 405


class TimedOut(RequestError):
    status = 408


class TooLarge(RequestError):
    status = 413


class HeadersTooLarge(RequestError):
    status = 431


class GenerationFailed(RequestError):
    status = 500
    kind = "InternalServerError"


class Unavailable(RequestError):
    """The same request may succeed later."""

    status = 503
    kind = "ServiceUnavailableError"
