"""The one exception for bad input."""


class InputError(ValueError):
    """Something that the caller can put right. The message is one line: the cause, then the valid choices."""
