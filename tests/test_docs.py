"""The README and the manual: their commands run, and their links lead somewhere.

docs/architecture.md explains the marks that a code block can have after its language.
"""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import pytest
import yaml

from hpsearch.cli import main
from tests.builders import read_rows

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)(.*)\n((?s:.*?))^```$", re.MULTILINE)
# The one model that the examples take from the hub. The tests must not need a network.
HUB = {
    "Qwen/Qwen3-8B": {
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": False,
    }
}


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    marks: dict[str, str]
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def blocks_of(page):
    text = page.read_text()
    for found in FENCE.finditer(text):
        marks = dict(mark.partition("=")[::2] for mark in shlex.split(found[2]))
        yield Block(page, text.count("\n", 0, found.start()) + 1, found[1], marks, found[3])


BLOCKS = [block for page in PAGES for block in blocks_of(page)]
CODE = [block for block in BLOCKS if block.language in ("sh", "python")]
RUN = [block for block in CODE if "not-run" not in block.marks]
NOT_RUN = [block for block in CODE if "not-run" in block.marks]


def commands_of(block):
    """Each command as a list of words. It continues after a backslash, and inside quotes."""
    pending = ""
    for line in block.text.replace("\\\n", " ").splitlines(keepends=True):
        pending += line
        try:
            words = shlex.split(pending, comments=True)
        except ValueError:
            continue
        pending = ""
        if words:
            yield words
    assert not pending, f"{block} has an unclosed quote"


def save_files_before(block):
    for earlier in BLOCKS:
        if earlier.page == block.page and earlier.line < block.line and "file" in earlier.marks:
            path = Path(earlier.marks["file"])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(earlier.text)


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A working directory with the examples of a clone, and a stand-in for the hub."""

    def download(repository, file):
        assert file == "config.json"
        path = tmp_path / "hub.json"
        path.write_text(json.dumps(HUB[repository]))
        return path

    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setenv("COLUMNS", "100")


def assert_has_a_result(arguments, printed):
    keys = dict(word.split("=", 1) for word in arguments if "=" in word)
    action = keys.get("action", "search")
    if {"--cfg", "--list"} & set(arguments):
        assert "llama" in printed or "train_settings" in printed
    elif action == "search":
        summaries = list(Path("results").rglob("final_result/*summary*.csv"))
        assert summaries and all(read_rows(path) for path in summaries)
        assert list(Path("results").rglob("report.html"))
    elif action == "plan":
        tables = [*Path("results").rglob("candidates.csv"), *Path("results").rglob("scaling.csv")]
        assert tables and all(read_rows(path) for path in tables)
    elif action == "predict":
        assert {row["predicted_status"] for row in read_rows(Path(keys["output"]))} == {"ok"}
    elif action == "profile":
        assert list(Path("results").rglob("profiles/*/*.json*"))
    else:
        assert re.search({"explain": r"GiB", "doctor": r"(?m)^ *ok +Trainer"}[action], printed)


def squeezed(text):
    return " ".join(text.split())


@pytest.mark.slow
@pytest.mark.parametrize("block", RUN, ids=str)
def test_an_example_runs_and_prints_what_the_page_shows(block, clone, capsys):
    save_files_before(block)
    if block.language == "python":
        exec(block.text, {})
        assert_has_a_result([], printed := capsys.readouterr().out)
    else:
        for number, (program, *arguments) in enumerate(commands_of(block)):
            assert program == "hpsearch", f'{block} runs {program}. Mark the block not-run="the reason".'
            assert main(arguments) == 0
            assert_has_a_result(arguments, printed := capsys.readouterr().out)
            if Path("results").exists():  # so that the next command must write a result of its own
                Path("results").rename(f"results{number}")
    for shown in BLOCKS[BLOCKS.index(block) + 1 :][:1]:
        if "output" in shown.marks:
            missing = [line for line in shown.text.splitlines() if squeezed(line) not in squeezed(printed)]
            assert not missing, f"{shown} is out of date. The command prints:\n{printed}"


@pytest.mark.parametrize("block", NOT_RUN, ids=str)
def test_an_example_that_cannot_run_here_says_why_and_names_real_keys_targets_and_scripts(block, clone):
    assert block.marks["not-run"]
    save_files_before(block)
    for program, *arguments in commands_of(block):
        if program == "hpsearch":
            if "--config-dir" in arguments:
                Path(arguments[arguments.index("--config-dir") + 1], "cluster").mkdir(parents=True, exist_ok=True)
            assert main([*arguments, "--cfg", "job"]) == 0
        elif program == "make":
            assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
        elif program == "python" and arguments[0].endswith(".py"):
            assert (ROOT / arguments[0]).is_file()


def test_every_block_has_known_marks_and_every_yaml_example_loads():
    assert RUN and NOT_RUN
    for block in BLOCKS:
        assert set(block.marks) <= {"not-run", "file", "output"}, block
        assert block.language in ("sh", "python", "yaml", "csv", "text"), f"{block} would escape these tests"
        if "output" in block.marks:
            assert BLOCKS[BLOCKS.index(block) - 1] in RUN, f"{block} follows no command that is run"
        if block.language == "yaml":
            assert isinstance(yaml.safe_load(block.text), dict), block


def prose_of(page):
    return FENCE.sub("", page.read_text())


def anchors_of(page):
    """The anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose_of(PAGES[0])] == []


def test_every_page_that_the_source_names_exists():
    named = {
        (str(path.relative_to(ROOT)), link)
        for folder in ("hpsearch", "conf", "scripts", "benchmarks", "examples", "tests")
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
        for link in re.findall(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", path.read_text(errors="replace"))
    }
    assert named
    assert sorted(found for found in named if not leads_somewhere(found[1], PAGES[0])) == []
