"""Errors that are shown to the user as a message, without a traceback."""


class EbbwatchError(Exception):
    """Something the user can put right. The message says what is wrong and what to do."""


class UnavailableError(EbbwatchError):
    """Kafka or the store cannot serve just now. Trying again later may work."""


class NotFoundError(EbbwatchError):
    """There is no such alert, sensor, road or customer."""


class TooLargeError(EbbwatchError):
    """The request is past a stated limit."""


class ConflictError(EbbwatchError):
    """The request is sound, but this deployment cannot serve it."""
