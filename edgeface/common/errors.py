"""Exceptions whose messages are written for the user."""


class EdgefaceError(Exception):
    """The job cannot be done; the message names the cause."""


class UsageError(EdgefaceError):
    """The options are out of range or contradict each other."""


class InputError(EdgefaceError):
    """One input cannot be used; a job that has other inputs continues."""


class SourceOfflineError(InputError):
    """A camera is not sending, as when its wearer is off shift. There is no evidence of a failure."""


def describe_error(error: BaseException) -> str:
    """Return a library's `error` as one line, without the path, which the caller's message already names."""
    from pydantic import ValidationError  # Importing pydantic is slow, and `--help` needs this module.

    if isinstance(error, ValidationError):
        return "; ".join(_format_validation_error(details["loc"], details["msg"]) for details in error.errors())
    return str(getattr(error, "strerror", None) or error)


def _format_validation_error(location: tuple[int | str, ...], message: str) -> str:
    """Format one validation error with its field path, in which indices start at 1.

    The invalid value is omitted, because it may be a password.
    """
    field_path = ".".join(str(part + 1) if isinstance(part, int) else part for part in location)
    message = message.removeprefix("Value error, ").replace("Extra inputs are not permitted", "no such setting")
    return f"{field_path}: {message}".lstrip(": ")
