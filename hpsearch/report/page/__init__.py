"""report.html: one file that opens offline. Each search keeps its part, since either can run without the other."""

from hpsearch.core.files import write_atomically
from hpsearch.core.request import Request
from hpsearch.report.folder import ServingFolder, TrainingFolder
from hpsearch.report.page.rendering import render


def write_page(request: Request) -> None:
    training, serving = TrainingFolder(request), ServingFolder(request)
    if parts := [path.read_text("utf-8") for path in (training.page_part, serving.page_part) if path.exists()]:
        title = f"{request.job.model.family}/{request.size_name}"
        write_atomically(training.page, render("report", title=title, parts=parts))
    else:
        training.page.unlink(missing_ok=True)
