"""The error that commands raise for the user to read."""


class CommandError(Exception):
    """Bad input to a command. The message is one line with the cause."""
