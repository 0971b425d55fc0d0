"""The command line. Its flags are public; its Python names are not."""


class UsageError(Exception):
    """A mistake in the flags, or in a file that they name. It is reported without a traceback."""
