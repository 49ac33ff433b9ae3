"""report.html in Chromium, with the network off."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

import hpsearch.report.page
from hpsearch.cli import main
from hpsearch.core.options import SCHEDULES
from hpsearch.report.page.stages import pipeline
from tests.builders import job, layout, plan, train
from tests.report.pages import CARDS, HOSTILE, OUT, PAGE, PREDICTED, measured

pytestmark = pytest.mark.slow

TRAFFIC = "search_config=llama/8b hardware=h100 request_rate=5 input_len=256 output_len=64 max_tpot_ms=20 logs=out"
CHART = "canvas => Chart.getChart(canvas).data.datasets.map(set => [set.label, set.data.length])"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"))


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """The pages of a measured search, of a large predicted one, and of traffic with a comparison."""

    def written(page, *searches):
        with contextlib.chdir(tmp_path_factory.mktemp("page")):
            assert all(main(arguments()) == 0 for arguments in searches)
            return page.absolute()

    return {
        "measured": written(PAGE, lambda: measured(*train(micro_batch_sizes=[1, 2, 3, 4, 12]))),
        "predicted": written(OUT, PREDICTED.copy),
        "cards": written(OUT, TRAFFIC.split, CARDS.copy),
    }


@pytest.fixture
def opened(browser, pages):
    """No page may log anything, throw, or fetch anything but itself."""
    problems = []
    with contextlib.ExitStack() as contexts:

        def opened(name, **options):
            page = contexts.enter_context(browser.new_context(offline=True, **options)).new_page()
            page.on("console", lambda message: problems.append(message.text))
            page.on("pageerror", lambda error: problems.append(str(error)))
            page.on("request", lambda sent: sent.url == pages[name].as_uri() or problems.append(sent.url))
            page.goto(pages[name].as_uri())
            return page

        yield opened
    assert not problems


@pytest.fixture(scope="module")
def schedules(browser):
    page = browser.new_page()
    page.add_script_tag(path=Path(hpsearch.report.page.__file__).with_name("scripts") / "schedules.js")
    return page


def slot(page, name):
    return page.locator(f"[data-slot={name}]").first


def column(page, heading):
    table = slot(page, "table")
    return table.locator(f"td:nth-child({table.locator('th').all_inner_texts().index(heading) + 1})").all_inner_texts()


def test_a_measured_search_sorts_filters_and_marks_what_is_predicted(opened):
    page = opened("measured")
    assert column(page, "MBS")[:3] == ["4", "3", "2"]
    assert [time.startswith("≈") for time in column(page, "s/step")] == [False, False, False, True, True]
    series = dict(slot(page, "speed").evaluate(CHART))
    assert series == {"Row 1 (measured)": 1, "Ranked (measured)": 2, "Failed its trial (predicted)": 2}
    slot(page, "table").get_by_role("button", name="MBS", exact=True).click()
    assert column(page, "MBS") == ["1", "2", "3", "4", "12"]
    page.get_by_label("Source", exact=True).first.select_option("predicted")
    assert column(page, "MBS") == ["1", "12"] and len(slot(page, "speed").evaluate(CHART)) == 1
    assert "warm-up of 3 steps" in slot(page, "steps-caption").inner_text()
    assert "A was measured to take 14.3% less time per step than B" in slot(page, "reasons").inner_text()

    slot(page, "table").locator("tbody tr").first.click()
    reasons = slot(page, "reasons").inner_text()
    assert "different evidence" in reasons and "was measured" not in reasons
    assert HOSTILE in slot(page, "chosen").inner_text() and "pwned" not in page.title()
    assert page.locator("img").count() == 0


def test_a_layout_is_chosen_by_its_point_or_by_keyboard(opened):
    page = opened("predicted")
    plot, chosen = slot(page, "speed"), slot(page, "chosen")
    assert f"of {sum(count for _, count in plot.evaluate(CHART)):,} layouts" in slot(page, "count").inner_text()
    assert "1F1B" in slot(page, "timeline-caption").inner_text()
    assert " saves " in slot(page, "reasons").inner_text()

    slot(page, "table").get_by_role("button", name="Show Row 3:").press("Enter")
    assert chosen.inner_text().startswith("Row 3:")
    plot.press("ArrowRight")
    assert chosen.inner_text().startswith("Row 4:") and "4" in page.locator("[aria-current=true] button").inner_text()
    slot(page, "pin").press("Enter")

    x, y, name = plot.evaluate("""canvas => {
        const chart = Chart.getChart(canvas), points = chart.data.datasets.at(-1).data;
        const point = points.reduce((one, other) => (one.x > other.x ? one : other));
        return [chart.scales.x.getPixelForValue(point.x), chart.scales.y.getPixelForValue(point.y), point.layout.name];
    }""")
    plot.click(position={"x": x, "y": y})
    chosen.get_by_text(name).wait_for()
    assert chosen.inner_text().startswith("Too large") and "B is Row 4:" in slot(page, "reasons").inner_text()

    page.get_by_label("PP", exact=True).select_option("16")
    slot(page, "table").locator("tbody tr").last.click()
    assert set(column(page, "PP")) == {"16"} and slot(page, "pipeline").is_hidden()
    assert "only the" in slot(page, "stages-caption").inner_text()


def test_a_script_is_copied_exactly(opened, pages):
    page = opened("predicted", permissions=["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy launch/megatron.sh").click()
    page.get_by_text("Copied").wait_for()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied == (pages["predicted"].parent / "launch/megatron.sh").read_text()


def test_a_comparison_and_traffic_share_a_page(opened):
    page = opened("cards")
    assert dict(slot(page, "cost").evaluate(CHART)) == {"h100": 2, "b200": 2}
    page.locator(".options").get_by_role("button", name="Days").click()
    cells = page.locator(".options tbody td:nth-child(4)")
    days = cells.evaluate_all("cells => cells.map(cell => Number(cell.dataset.value))")
    assert days == sorted(days) and len(days) == 4
    assert dict(slot(page, "trade-off").evaluate(CHART))["Row 1 (predicted)"] == 1


@pytest.mark.parametrize("name", ["measured", "cards"])
def test_it_fits_a_phone_and_follows_dark_mode(opened, name):
    page = opened(name, viewport={"width": 360, "height": 740}, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 22, 28)"
    dark = page.evaluate("Chart.defaults.color")
    page.emulate_media(color_scheme="light")
    page.wait_for_function("dark => Chart.defaults.color !== dark", arg=dark)


def test_the_recommendation_needs_no_javascript(opened):
    page = opened("measured", java_script_enabled=False)
    text = page.locator(".recommendation").first.inner_text()
    assert "gpt3_tiny_1nodes_tp1_pp1_dp1_vp1_mbs4" in text and "launch/command.sh" in text
    assert slot(page, "speed").is_hidden()


def test_split_schedules_run_their_passes_in_pytorchs_order(schedules):
    from tests.cost.test_schedules import CASES, work_of

    kinds = {"F": "FORWARD", "B": "FULL_BACKWARD", "I": "BACKWARD_INPUT", "W": "BACKWARD_WEIGHT"}
    for schedule, pp, count in [*CASES, (SCHEDULES.index("zbv"), 4, 4), (SCHEDULES.index("dualpipev"), 3, 6)]:
        stages = [{"chunks": [0.5, 0.5], "passes": [1, 1, 1]}] * pp
        shape = {"schedule": SCHEDULES[schedule], "micro_batches": count, "stages": stages}
        ours = schedules.evaluate("shape => passesOf(shape)", shape)
        named = [[(kinds[one["kind"]], one["place"], one["batch"]) for one in stage] for stage in ours]
        assert named == work_of(schedule, pp, count), shape


@pytest.mark.parametrize(
    ("pp", "vp", "schedule"),
    [(2, 1, "1f1b"), (8, 1, "1f1b"), (4, 4, "1f1b"), (4, 2, "zero_bubble"), (4, 2, "zbv"), (4, 2, "dualpipev")],
)
def test_a_timeline_ends_with_the_cost_models_step(schedules, pp, vp, schedule):
    cost = plan(job(), "torchtitan").cost
    chosen = layout(32, pp=pp, vp=vp, dp=8 // pp, schedule=SCHEDULES.index(schedule))
    shape = pipeline(cost, chosen)
    end = schedules.evaluate("shape => simulate(shape).end", shape) + shape["closing"]
    assert end == pytest.approx(cost.estimate(chosen).step_time, rel=0.02)
