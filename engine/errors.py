"""The error that commands report in one line."""


class NacreError(Exception):
    """A problem that the user can put right. The message names the cause."""
