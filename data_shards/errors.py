"""The error that every fault in a dataset raises."""


class ShardError(Exception):
    """A fault that the user can put right. The message names the file or class and says what to do."""
