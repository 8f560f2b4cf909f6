"""Errors are classed by what the caller should do about them."""


class Error(Exception):
    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field
        """The argument at fault, or empty."""


class InvalidError(Error, ValueError):
    """Change the input."""


class NotFoundError(Error, LookupError):
    """Name something that exists."""


class ConflictError(Error):
    """Choose another name, or ask to replace."""


class ForbiddenError(Error):
    """Get permission."""


class OverloadedError(Error):
    """Try again later."""


class UnavailableError(Error):
    """Try again, here or elsewhere."""


class InternalError(Error):
    """Report it."""


_KINDS = {
    "invalid": InvalidError,
    "not_found": NotFoundError,
    "conflict": ConflictError,
    "forbidden": ForbiddenError,
    "overloaded": OverloadedError,
    "unavailable": UnavailableError,
    "internal": InternalError,
}


def error_of(failure: dict[str, str]) -> Error:
    return _KINDS[failure["kind"]](failure["message"], failure["field"])
