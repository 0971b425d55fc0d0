"""Why a transport declines an exchange."""


class Unavailable(RuntimeError):
    """A transport cannot carry an exchange. Where the host can tell, every rank raises this together."""


class AcrossHosts(Unavailable):
    """The ranks are not on one host. That is no fault, so "auto" moves on without a warning."""
