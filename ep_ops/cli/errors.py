"""The one error that the command line reports without a traceback."""


class UsageError(Exception):
    """A mistake in the flags, or in a file that they name."""
