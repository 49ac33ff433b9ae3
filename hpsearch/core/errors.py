"""Failures that the user can act on. The command line prints them without a traceback."""


class HpsearchError(Exception):
    exit_code = 1


class NoWinnerError(HpsearchError):
    """No layout fits, or every trial failed."""


class SchedulerError(HpsearchError):
    """The cluster will not run trials, whatever their layout."""


class InputError(HpsearchError):
    """A key, value or file that cannot be used. Raised before anything is written."""

    exit_code = 2
