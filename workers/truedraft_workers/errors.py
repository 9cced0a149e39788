"""The error that users read when a server cannot start."""


class SetupError(Exception):
    """A model, option or machine that cannot be served. The message is one line with the cause."""


class WeightsChangedError(SetupError):
    """A checkpoint's files no longer hold what they held when they were opened."""
