"""The error that ends a command with exit status 2."""


class CheckError(Exception):
    """Checking was not possible. Never a finding: the message names the cause in one line."""
