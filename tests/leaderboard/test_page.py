"""The leaderboard's page, in headless Chromium."""

import csv
import shutil

import pytest
from playwright.sync_api import sync_playwright

from harness import GRPO, OPD, SFT, Project

pytestmark = pytest.mark.extended

SCRIPT, FORMULA = "</script><script>document.title='ran'</script>", "=cmd()"


@pytest.fixture(scope="module")
def published(tmp_path_factory, model):
    project = Project(tmp_path_factory.mktemp("page") / "demo", model)
    for name in ("train.csv", "test.csv"):
        text = (project.folder / name).read_text()
        (project.folder / name).write_text(text.replace(",green", f",{SCRIPT}").replace(",blue", f",{FORMULA}"))
    project.task.update(baseline="majority", system=SCRIPT)
    project.config["tasks"] = {"<script>": project.task}
    project.runs.update(sft=SFT, short=SFT | {"steps": 2}, flat=GRPO | {"reward": project.function("return 1")})
    project.runs.update({SCRIPT: OPD, FORMULA: SFT | {"steps": 3}})
    project.run()
    return project.published


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    assert executable, "These tests need Chromium on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=executable, args=["--disable-quic", "--disable-background-networking"]
        )


@pytest.fixture
def page(browser, published):
    """Fails the test if the page asks for any other file, or reports an error."""
    page, problems = browser.new_page(offline=True), []
    page.on("request", lambda request: "leaderboard.html" in request.url or problems.append(request.url))
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.goto((published / "leaderboard.html").as_uri())
    yield page
    page.close()
    assert problems == []


def column(page, heading):
    table = page.locator("table.sortable").first
    index = table.locator("th").all_inner_texts().index(heading) + 1
    return table.locator(f"td:nth-child({index})").all_inner_texts()


def test_names_and_labels_stay_text_everywhere(page, published):
    assert (page.title(), page.locator("script").count()) == ("demo · tuneproof", 1)
    assert {SCRIPT, FORMULA} <= set(column(page, "Run"))
    assert {SCRIPT, FORMULA} <= set(page.locator("th").all_inner_texts())
    markdown = (published / "leaderboard.md").read_text()
    assert "<" not in markdown
    assert "&lt;script&gt;" in markdown
    with (published / "leaderboard.csv").open() as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert {f"'{FORMULA}", f"class: {FORMULA}", SCRIPT} <= set(cells)
    assert not any(cell.startswith("=") for cell in cells)


def test_columns_sort_as_numbers_with_empty_cells_last(page):
    table = page.locator("table.sortable").first
    for descending in (True, False):
        table.get_by_role("button", name="Score").click()
        scores = [float(text.rstrip("%")) for text in column(page, "Score")]
        assert scores == sorted(scores, reverse=descending)
        assert len(set(scores)) > 1
    table.get_by_role("button", name="Rank").click()
    ranks = column(page, "Rank")
    assert (ranks[0], ranks[-1]) == ("1", "")


def test_plots_place_each_lift_within_its_interval(page):
    tracks = page.locator(".track").all()
    assert len(tracks) == 4
    for track in tracks:
        bar, dot = (track.locator(name).bounding_box() for name in (".bar", ".dot"))
        assert bar["x"] - 1 <= dot["x"] + dot["width"] / 2 <= bar["x"] + bar["width"] + 1
    assert page.locator(".plot .dot").count() == 6


def test_a_run_opens_to_its_curves_proof_and_difference_from_another(page):
    page.get_by_role("link", name="sft", exact=True).first.click()
    run = page.locator(".run[open]")
    assert run.locator("polyline").count() == 2
    assert "14 of 14 modules moved" in run.inner_text()
    run.locator("select").select_option(label="<script> / short")
    lines = [row.inner_text().split("\t") for row in run.locator(".difference tr").all()]
    assert ["train.settings.steps", "8", "2"] in lines
    assert not any("learning_rate" in line[0] for line in lines)


def test_a_rejected_run_has_its_own_table_with_the_reason(page):
    assert "no_reward_variance: all 16 groups were all-right" in page.locator(".absent").inner_text()
    assert "flat" not in column(page, "Run")
    assert "seed variance is unmeasured" in page.locator("body").inner_text()


def test_it_fits_a_phone_and_follows_dark_mode(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.evaluate("document.querySelectorAll('details').forEach(run => run.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    colours = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert colours == ["rgb(255, 255, 255)", "rgb(18, 22, 27)"]
