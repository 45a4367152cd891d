"""The errors that commands report in one line."""


class NacreError(Exception):
    """A problem that the user can put right. The message names the cause."""


class FlagError(NacreError):
    """A setting that is wrong in itself, or beside another."""

    status = 2  # of the command
