"""The exception that commands report without a traceback."""


class InputError(Exception):
    """An error that the user can correct. The message names the cause and the location."""
