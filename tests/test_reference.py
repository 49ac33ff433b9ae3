"""docs/reference.md is current, and describes exactly the keys and columns that the code has."""

import csv
import importlib.util
import re
from dataclasses import replace
from pathlib import Path

import pytest

from hpsearch.cli import main
from hpsearch.config.short_keys import full_key
from hpsearch.config.source import shipped_defaults

ROOT = Path(__file__).parents[1]
SPEC = importlib.util.spec_from_file_location("reference", ROOT / "scripts" / "reference.py")
reference = importlib.util.module_from_spec(SPEC)
SPEC.loader.exec_module(reference)


@pytest.fixture(scope="module")
def tables():
    return reference.read_tables()


def test_the_page_is_current(tables):
    is_current = reference.PAGE.read_text(encoding="utf-8") == reference.page(reference.read_glossary(), tables)
    assert is_current, "docs/reference.md is out of date. Run: python scripts/reference.py"


@pytest.mark.parametrize("kind", ["keys", "columns", "layouts", "predictions", "statuses"])
def test_a_new_name_needs_a_description(tables, kind):
    grown = replace(tables[kind], rows={**tables[kind].rows, "novel": []})
    with pytest.raises(reference.GlossaryError, match=rf"novel \({kind}\) has no description"):
        reference.page(reference.read_glossary(), tables | {kind: grown})


@pytest.mark.parametrize(("kind", "gone"), [("keys", "cluster.partition"), ("columns", "MFU"), ("layouts", "etp")])
def test_the_description_of_a_removed_name_is_refused(tables, kind, gone):
    shrunk = replace(tables[kind], rows={name: row for name, row in tables[kind].rows.items() if name != gone})
    with pytest.raises(reference.GlossaryError, match=rf"{gone} \({kind}\) is described, but is not in the code"):
        reference.page(reference.read_glossary(), tables | {kind: shrunk})


def test_a_name_is_described_only_once(tables):
    glossary = reference.read_glossary()
    glossary[0]["sections"].append({"title": "Again", "table": "keys", "meanings": {"strategy": "Once more."}})
    with pytest.raises(reference.GlossaryError, match=r"strategy \(keys\) is described twice"):
        reference.page(glossary, tables)


def test_every_key_with_a_default_is_listed(tables):
    def leaves(tree, prefix=""):
        for name, value in tree.items():
            yield from leaves(value, f"{prefix}{name}.") if isinstance(value, dict) and value else [prefix + name]

    assert set(leaves(shipped_defaults())) <= {*tables["keys"].rows, *tables["unused keys"].rows}


def test_a_key_has_its_short_names_values_and_default(tables):
    rows, train = tables["keys"].rows, "search_config.train_settings."
    assert rows[f"{train}zero_stages"] == [
        f"`{train}zero_stages`<br>Short: `zero`, `zero_stages`",
        "`auto`, list of integers from 0 to 3",
        "`auto`",
    ]
    assert rows[f"{train}max_steps_per_run"][1:] == ["integer ≥ 3", "`50`"]
    assert rows["cluster.gpus_per_node"] == ["`cluster.gpus_per_node`", "integer ≥ 0, `auto`, `null`", "`auto`"]
    assert rows["search_config.inference_settings.run.engine"][0].endswith("Short: `run.engine`")
    for key, (cell, *_) in rows.items():
        assert {full_key(name) for name in re.findall("`(.+?)`", cell)} == {key}


def test_no_column_that_a_reader_names_is_missed(tables):
    """The generator finds these columns by reading example rows, which could skip a branch."""
    readers = [path for path in (ROOT / "hpsearch" / "config").glob("*.py") if path.name != "trace.py"]
    named = {name for path in readers for name in re.findall(r'\brow\.\w+\("(\w+)"', path.read_text())}
    assert len(named) > 40
    assert named <= tables["layouts"].rows.keys()


@pytest.mark.parametrize(
    ("arguments", "written"),
    [
        ("action=plan num_nodes=[1,2]", {"scaling"}),
        ("engine=megatron run_inference_hp_search=false", {"final_summary", "failed_jobs", "candidates"}),
        (
            "run_training_hp_search=false run_inference_hp_search=true bs=1",
            {"inference_summary", "inference_failed_jobs", "inference_candidates"},
        ),
        (
            "concurrency=2 run.tp=1 run.pp=1 batched=512",
            {"serving_summary", "serving_failed_jobs", "serving_candidates"},
        ),
    ],
)
def test_real_files_have_the_listed_columns(tmp_path, arguments, written):
    job = "search_config=llama/8b hardware=h100 num_nodes=1 tp=2 pp=1 mbs=1 prices.h100=2"
    assert main([*job.split(), *arguments.split(), f"logs={tmp_path}"]) == 0
    files = {re.sub(r"_\d+nodes", "", path.stem): path for path in tmp_path.rglob("*.csv")}
    assert files.keys() == written
    for name, path in files.items():
        header = next(csv.reader(path.read_text().splitlines()))
        assert set(header) == set(reference.output_files()[name]) - {"Baseline", "Speedup"}


def test_links_within_the_page_lead_to_headings():
    text = reference.PAGE.read_text(encoding="utf-8")
    anchors = [title.lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.+)", text)]
    assert len(anchors) == len(set(anchors))
    assert set(re.findall(r"\]\(#(.+?)\)", text)) <= set(anchors)
