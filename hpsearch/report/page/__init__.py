"""report.html: one file that opens offline. Each search keeps its part, since either can run without the other."""

from hpsearch.core.files import write_atomically
from hpsearch.core.request import Request
from hpsearch.report.folder import ResultsFolder, ServingFolder
from hpsearch.report.page.rendering import render


def write_page(training: Request) -> None:
    folders = (ResultsFolder(training), ServingFolder(training))
    parts = [one.page_part.read_text("utf-8") for one in folders if one.page_part.exists() and one.summary.exists()]
    if parts:
        title = f"{training.job.model.family}/{training.size_name}"
        write_atomically(folders[0].page, render("report", title=title, parts=parts))
    else:
        folders[0].set_aside([folders[0].page])
