"""Failures that the user can act on. The command line prints them without a traceback."""


class HpsearchError(Exception):
    exit_code = 1


class NoWinnerError(HpsearchError):
    """No layout fits, or every trial failed."""


class SchedulerError(HpsearchError):
    """The cluster cannot run trials, whatever their layout."""


class InputError(HpsearchError):
    """A key, value or file is invalid. This is raised before anything is written."""

    exit_code = 2
