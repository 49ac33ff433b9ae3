"""Keeps a search's files and the page from showing a winner that no longer is one."""

from pathlib import Path

from hpsearch.core.request import Request
from hpsearch.report.folder import ResultsFolder
from hpsearch.report.page import write_page
from hpsearch.report.terminal import say


def claim_results(request: Request, folder: ResultsFolder, fingerprint: str) -> None:
    _moved(request, folder, folder.claim([*folder.of_winner, folder.failures], fingerprint), "a different search")


def withdraw_winner(request: Request, folder: ResultsFolder) -> None:
    _moved(request, folder, folder.set_aside(folder.of_winner), "the earlier winner")


def _moved(request: Request, folder: ResultsFolder, earlier: Path | None, whose: str) -> None:
    if earlier:
        folder.set_aside([folder.page])
        write_page(request)
        say(f"Moved the results of {whose} to {earlier}.")
