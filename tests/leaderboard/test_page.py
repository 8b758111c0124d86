"""The leaderboard's page, the index and the page of `show`, in headless Chromium at a phone's width and a desk's."""

import csv
import json
import shlex
import shutil
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import combinations
from threading import Thread

import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from boards import Scored, crowded_board, full_board, leaderboard_of, right
from harness import GRPO, OPD, ROOT, SFT, Project, invoke
from tuneproof.leaderboard.render.files import write_tables

pytestmark = pytest.mark.extended

SCRIPT, FORMULA = "</script><script>document.title='ran'</script>", "=cmd()"
HEIGHT = 844
CUT_OFF = """() => [...document.body.querySelectorAll("*:not(svg *, option)")].filter((element) => {
  const box = element.getBoundingClientRect();
  const frame = element.parentElement.closest("figure, body").getBoundingClientRect();
  const scrolls = getComputedStyle(element).overflowX !== "visible" && element.scrollWidth > element.clientWidth;
  return element.checkVisibility() && (box.left < frame.left - 1 || box.right > frame.right + 1 || scrolls);
}).map((element) => element.outerHTML.slice(0, 100))"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Return some committed results with made-up ones beside them, all rebuilt by the command."""
    results = tmp_path_factory.mktemp("site") / "results"
    for name in ("quickstart", "suite", "cross-tokenizer", "cross-tokenizer-teacher"):
        shutil.copytree(ROOT / "results" / name, results / name)
    crowded_board(results / "two models #1")
    full_board(results / "full")
    invoke("leaderboard", "--results", results)
    return results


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


@pytest.fixture(params=[390, 1440])
def visit(browser, request):
    """Return a function that opens a file. The test fails if that asks for any other, or reports an error."""
    page, problems = browser.new_page(offline=True, viewport={"width": request.param, "height": HEIGHT}), []
    page.set_default_timeout(20_000)
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))

    def visit(path):
        page.goto((path / "leaderboard.html" if path.is_dir() else path).as_uri())
        return page

    yield visit
    page.close()
    assert problems == []


def column(within, heading):
    table = within.locator("table.sortable").first
    index = table.locator("th").all_text_contents().index(heading) + 1
    return table.locator(f"tr:not([hidden]) td:nth-child({index})").all_text_contents()


def figure(within, title):
    return within.locator(f"figure:has(> figcaption:text-is({json.dumps(title)}))")


def boxes(locator):
    return locator.evaluate_all("all => all.map((element) => element.getBoundingClientRect().toJSON())")


def centres(locator):
    return [(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2) for box in boxes(locator)]


def values_of_dots(plot):
    """Return where each dot lies, as a reader would find from the first and last tick of each axis."""

    def scale(ticks, axis):
        values = [float(text.strip("%").replace(",", "")) for text in ticks.all_text_contents()]
        first, *_, last = (centre[axis] for centre in centres(ticks))
        return lambda place: values[0] + (values[-1] - values[0]) * (place - first) / (last - first)

    across, up = scale(plot.locator(".ticks span"), 0), scale(plot.locator(".rule span"), 1)
    dots = plot.locator(".plot .dot")
    names = dots.evaluate_all("all => all.map((dot) => dot.title)")
    return {name: (across(x), up(y)) for name, (x, y) in zip(names, centres(dots), strict=True)}


def assert_on_first_screen(locator):
    assert boxes(locator)
    assert all(box["height"] and box["bottom"] <= HEIGHT for box in boxes(locator))


def test_the_first_screen_says_which_method_how_sure_and_at_what_cost(visit, results):
    page = visit(results / "quickstart")
    answers = page.locator(".answers").first
    assert answers.locator("dt").all_inner_texts() == ["Which method", "How sure", "At what cost"]
    assert answers.locator("b").all_inner_texts() == ["prefilled", "No clear winner", "No training"]
    assert_on_first_screen(answers)
    tops = [boxes(page.locator(part))[0]["top"] for part in (".conclusion", "figure", "table", ".run")]
    assert tops == sorted(tops)
    assert not page.locator(".proof").first.is_visible()
    page.get_by_text("What these columns mean").first.click()
    assert "n.s., for not significant" in page.locator(".help[open]").inner_text()
    assert {"Seed", "Lift", "On-policy distillation"} <= set(page.locator("#terms dt").all_inner_texts())
    assert "`" not in page.locator("body").inner_text()


def test_each_runs_command_shows_its_wrong_answers(visit, published, monkeypatch):
    page = visit(published)
    assert page.locator(".task .command").is_visible()
    monkeypatch.chdir(published.parent.parent)
    runs = column(page.locator(".task"), "Run")
    for run, command in zip(runs, page.locator(".run .command").all_text_contents(), strict=True):
        program, *arguments = shlex.split(command)
        result = invoke(*arguments)
        assert (program, "--wrong" in arguments, result.exit_code) == ("tuneproof", True, 0)
        assert f"demo: <script>/{run}" in result.stdout


def test_the_index_leads_to_every_page_and_gives_each_conclusion(visit, results):
    page = visit(results / "index.html")
    text, folders = page.locator("body").inner_text(), sorted(path.parent for path in results.glob("*/manifest.json"))
    assert page.get_by_role("link").all_inner_texts() == [folder.name for folder in folders]
    for folder in folders:
        for conclusion in json.loads((folder / "leaderboard.json").read_text())["conclusions"]:
            assert conclusion["text"].partition("\n")[0] in text
    assert "Rejected: flat" in text
    page.get_by_role("link", name="two models #1").click()
    expect(page).to_have_title("two models #1 · tuneproof")


def test_nothing_is_cut_off(visit, results, published):
    for path in (results / "index.html", published, results / "suite", results / "full", results / "two models #1"):
        page = visit(path)
        page.evaluate("document.querySelectorAll('details').forEach((details) => details.open = true)")
        page.wait_for_selector(".run:last-child select, .index")
        assert page.evaluate(CUT_OFF) == [], path
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_with_two_models_every_point_can_be_identified(visit, results):
    page = visit(results / "two models #1")
    plot = figure(page, "Score against cost")
    labels, legend = plot.locator(".plot .label"), plot.locator(".legend li")
    assert labels.all_inner_texts() == legend.locator(".label").all_inner_texts() == [str(n) for n in range(1, 16)]
    names = legend.locator("b").all_inner_texts()
    assert len(set(names)) == 15
    assert "sft-100 on HuggingFaceTB/SmolLM2-360M-Instruct" in names
    assert plot.locator(".leader").count() == 15
    dots = boxes(plot.locator(".plot .dot"))
    for a, b in [*combinations(boxes(labels), 2), *((label, dot) for label in boxes(labels) for dot in dots)]:
        assert a["right"] <= b["left"] or b["right"] <= a["left"] or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
    assert len(set(page.locator(".scores .who").all_inner_texts())) == 15


def test_a_training_curve_has_axes_units_and_a_true_caption(visit, results):
    page = visit(results / "cross-tokenizer-teacher")
    page.get_by_role("link", name="sft", exact=True).first.click()
    run = page.locator(".run[open]")
    training = json.loads((results / "cross-tokenizer-teacher" / "records" / run.get_attribute("id")).read_text())
    steps, (first, *_, last) = training["training"]["steps"], training["training"]["curves"]["loss"]
    curve = figure(run, "loss")
    assert curve.locator(".y-title, .x-title").all_inner_texts() == ["loss (nats per token)", "Training step"]
    assert first > last
    assert f"It starts at {first:.3g} and ends at {last:.3g}." in curve.inner_text()
    step, loss = values_of_dots(curve)["seed 0"]
    assert (step, loss) == (pytest.approx(steps, rel=0.02), pytest.approx(last, abs=first / 40))


def test_a_teacher_is_a_level_and_not_a_point_at_no_cost(visit, results):
    plot = figure(visit(results / "cross-tokenizer"), "Score against cost")
    rows = json.loads((results / "cross-tokenizer" / "leaderboard.json").read_text())["rows"]
    trained = {row["run"]: (row["work_seconds"], 100 * row["score"]) for row in rows if row["seconds"]}
    (teacher,) = [row for row in rows if row["role"] == "reference"]
    assert values_of_dots(plot) == {run: pytest.approx(point, rel=0.03) for run, point in trained.items()}
    assert plot.locator("polyline.level").count() == 2
    assert (
        f"{teacher['run']}: {teacher['score']:.1%}, not trained here, so it has no training cost" in plot.inner_text()
    )


def test_a_local_model_goes_by_its_name(visit, published, model):
    page = visit(published)
    assert page.locator(".lead b").inner_text() == model.name
    assert page.locator(".run:has(.proof)").first.locator(".recipe tr:first-child > *").all_text_contents() == [
        "model",
        model.name,
    ]


def test_a_rejection_is_seen_at_once_with_reason_and_remedy(visit, published):
    page = visit(published)
    assert_on_first_screen(alert := page.locator(".alert"))
    assert "<script> / flat" in alert.inner_text()
    assert "no_reward_variance: all 16 groups were all-right" in alert.inner_text()
    assert "that the reward depends on the completion." in alert.inner_text()
    alert.get_by_role("link").click()
    expect(page.locator(".absent")).to_be_in_viewport()
    assert "flat" not in column(page, "Run")
    assert "seed variance is unmeasured" in page.locator("body").inner_text()


def test_numbers_with_text_sort_by_value_and_empty_cells_come_last(visit, tmp_path):
    values = ["learning_rate = 5e-05", "learning_rate = 0.0002", "learning_rate = 0.001", "limit = 50", "limit = 200"]
    scores = {"run-10": right(9, 8), "run-9": right(100, 99), "run-100": right(30, 31)}
    runs = [Scored("t", "base", right(20)), *(Scored("t", name, seeds) for name, seeds in scores.items())]
    runs += [Scored("t", "run-9", right(5), role="candidate", variant=variant) for variant in reversed(values)]
    write_tables(tmp_path, leaderboard_of(tmp_path, *runs))
    page = visit(tmp_path)

    def runs_by(heading):
        page.get_by_role("button", name=heading).first.click()
        return column(page, "Run")

    assert runs_by("Run") == ["base", "run-9", "run-10", "run-100"]
    assert runs_by("Each seed") == ["run-10", "run-100", "run-9", "base"]
    assert runs_by("Score") == ["run-9", "run-100", "base", "run-10"]
    assert runs_by("Lift over base") == ["run-9", "run-100", "run-10", "base"]
    assert runs_by("Lift over base") == ["run-10", "run-100", "run-9", "base"]
    sweeps = page.locator(".more", has_text="Sweeps")
    sweeps.locator("summary").first.click()
    sweeps.get_by_role("button", name="Values").click()
    assert column(sweeps, "Values") == values


def test_the_pictures_put_each_result_where_it_belongs(visit, results):
    page = visit(results / "full")
    progress = values_of_dots(figure(page, "Validation score against cost"))
    ends = {"sft": (60, 80), "grpo": (150, 90), "opd": (120, 60)}
    assert progress == {run: pytest.approx(end, abs=1) for run, end in ends.items()}
    forgetting = values_of_dots(figure(page, "Gain against forgetting: arc"))
    assert forgetting == {"sft": pytest.approx((-2, 66.3), abs=1), "grpo": pytest.approx((-20, 77.7), abs=1)}
    examples = figure(page, "Score against examples")
    assert examples.locator(".ticks span").all_inner_texts() == ["10", "100", "1,000"]
    assert examples.locator(".series").get_attribute("points").split() == ["34.9,51.2", "65.1,82.5", "100,97.5"]
    shaky = page.locator(".scores .row", has_text="opd")
    (track,) = boxes(shaky.locator(".track"))
    seeds = [100 * (x - track["x"]) / track["width"] for x, _ in centres(shaky.locator(".dot"))]
    assert seeds == pytest.approx([85, 9, 80], abs=1)
    shaky.get_by_role("link", name="1 warning").click()
    assert "seed 1 scores 9.0%" in page.locator(".warning:target").inner_text()
    bars, dots = boxes(page.locator(".lifts .bar")), centres(page.locator(".lifts .dot"))
    assert len(bars) == 6
    assert all(bar["left"] <= x <= bar["right"] for bar, (x, _) in zip(bars, dots, strict=True))


def test_the_keyboard_opens_a_run_compares_its_recipe_and_sorts(visit, published):
    page = visit(published)

    def tab_to(selector):
        for _ in range(100):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
                return
        pytest.fail(f"Tab never reaches {selector}")

    tab_to('button:text-is("Score")')
    for key, descending in (("Enter", True), ("Space", False)):
        page.keyboard.press(key)
        scores = [float(text.rstrip("%")) for text in column(page, "Score")]
        assert scores == sorted(scores, reverse=descending) != scores[::-1]
    tab_to('a:text-is("sft")')
    page.keyboard.press("Enter")
    run = page.locator(".run[open]")
    expect(run.locator("summary").first).to_be_focused()
    assert "14 of 14 modules moved" in run.inner_text()
    tab_to(".run[open] .settings summary")
    page.keyboard.press("Enter")
    tab_to("select")
    page.keyboard.press("ArrowDown")
    expect(run.locator(".difference")).to_be_visible()
    run.locator("select").select_option(label="<script> / short")
    lines = [row.inner_text().split("\t") for row in run.locator(".difference tr").all()]
    assert ["train.settings.steps", "8", "2"] in lines
    assert not any("learning_rate" in line[0] for line in lines)


def test_names_and_labels_stay_text_everywhere(visit, published):
    page = visit(published)
    assert (page.title(), page.locator("script").count()) == ("demo · tuneproof", 1)
    assert {SCRIPT, FORMULA} <= set(column(page, "Run"))
    assert {SCRIPT, FORMULA} <= set(page.locator("th").all_text_contents())
    markdown = (published / "leaderboard.md").read_text()
    assert "<" not in markdown
    assert "&lt;script&gt;" in markdown
    with (published / "leaderboard.csv").open() as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert {f"'{FORMULA}", f"class: {FORMULA}", SCRIPT} <= set(cells)
    assert not any(cell.startswith("=") for cell in cells)


def test_it_follows_dark_mode(visit, published):
    page, colours = visit(published), []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert colours == ["rgb(255, 255, 255)", "rgb(18, 22, 27)"]


def test_the_page_of_show_searches_replies_and_compares_them_with_another_runs(visit, published, tmp_path):
    def items_of(run, *flags):
        return list(map(json.loads, invoke("show", run, "--results", published, "--json", *flags).stdout.splitlines()))

    ours, theirs = items_of("sft", "--html", tmp_path / "sft.html"), items_of("majority")
    page = visit(tmp_path / "sft.html")
    items = page.locator(".items")
    assert column(items, "Prompt") == [item["prompt"] for item in ours]
    assert items.locator("th:visible").all_inner_texts() == ["Prompt", "Answer", "Reply", "Score"]
    page.locator("#which").select_option("wrong")
    assert column(items, "Prompt") == [item["prompt"] for item in ours if item["score"] < 1]
    page.locator("#rival").select_option("majority")
    assert items.locator("th:visible").all_inner_texts()[4:] == ["Reply of majority", "Score of majority"]
    leads = {a["prompt"]: a["score"] - b["score"] for a, b in zip(ours, theirs, strict=True)}
    assert any(leads.values())
    for which, sign in (("better", 1), ("worse", -1)):
        page.locator("#which").select_option(which)
        assert column(items, "Prompt") == [prompt for prompt, lead in leads.items() if lead == sign]
    page.locator("#which").select_option("all")
    assert page.evaluate(CUT_OFF) == []
    page.locator("#search").fill(FORMULA.upper())
    found = column(items, "Answer")
    assert 0 < found.count(FORMULA) <= len(found) < len(ours)
    assert page.locator("output").inner_text() == f"{len(found)} of {len(ours)} items"
    assert page.locator("script").count() == 1


def test_the_published_site_has_the_index_and_all_that_it_leads_to(browser, results):
    """The workflow's own step gathers the site. GitHub Pages serves it below the repository's name, as this does."""
    steps = yaml.safe_load((ROOT / ".github/workflows/leaderboard.yml").read_text())["jobs"]["check"]["steps"]
    (gather,) = (step["run"] for step in steps if "_site" in step.get("run", ""))
    subprocess.run(["bash", "-ec", gather], cwd=results.parent, check=True)
    names = sorted(path.parent.name for path in results.glob("*/manifest.json"))
    files = ("index.html", "leaderboard.html", "leaderboard.json", "leaderboard.csv")
    site = results.parent / "_site"
    expected = {site / "index.html", *(site / name / file for name in names for file in files)}
    assert set(filter(lambda path: path.is_file(), site.rglob("*"))) == expected
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=results.parent)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        page, root = browser.new_page(), f"http://127.0.0.1:{server.server_port}/_site/"
        try:
            page.goto(root)
            links = page.get_by_role("link").evaluate_all("all => all.map((link) => link.href)")
            for name, link in zip(names, links, strict=True):
                assert f"<title>{name} · tuneproof</title>" in page.request.get(link).text()
            page.goto(f"{root}suite/")
            expect(page).to_have_title("suite · tuneproof")
        finally:
            page.close()
            server.shutdown()
