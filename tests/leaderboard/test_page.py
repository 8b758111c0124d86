"""The leaderboard's page, the index and the page of `show`, in headless Chromium at a phone's width and a desk's."""

import csv
import json
import re
import shlex
import shutil
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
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
CUT_OFF = """() => [...document.body.querySelectorAll("*:not(svg *, option, wbr)")].filter((element) => {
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


def board_of(folder):
    return json.loads((folder / "leaderboard.json").read_text())


def task(page, name):
    return page.locator(f".task:has(h2:text-is({json.dumps(name)}))")


def unfold(within, title):
    """Click on a fold's title, and return the fold."""
    summary = within.locator(".fold > summary", has_text=title).first
    summary.click()
    return summary.locator("..")


def open_run(card, run):
    """Click on a run in a task's chart, and return its panel."""
    card.locator(".scores").get_by_role("link", name=run, exact=True).click()
    return card.locator(".run:has(:target)")


def test_the_first_screen_has_the_decision_and_the_rest_is_folded(visit, results):
    page = visit(results / "suite")
    conclusions = board_of(results / "suite")["conclusions"]
    assert_on_first_screen(page.locator(".task .verdict").first)
    assert_on_first_screen(page.locator("nav a"))
    for conclusion in conclusions:
        card = task(page, conclusion["task"])
        lines = card.locator(".verdict, .reasons li").all_inner_texts()
        assert lines == conclusion["text"].replace("`", "").split("\n")
        picks = card.locator(".who:has(.pick) > :first-child").all_inner_texts()
        assert picks == list(filter(None, [conclusion["recommended"]]))
    assert page.locator("table:visible, .plot:visible, .proof:visible").count() == 0
    assert page.evaluate("document.documentElement.scrollHeight") < 1.5 * HEIGHT * len(conclusions)


def test_a_ranking_is_a_table_on_a_desk_and_cards_on_a_phone(visit, results):
    page = visit(results / "suite")
    ranking = unfold(task(page, "intents"), "Scores")
    page.evaluate("new Promise((resolve) => setTimeout(resolve, 200))")
    assert ranking.locator("> .table").evaluate("box => box.matches('.stacked')") == (page.viewport_size["width"] < 500)


def test_the_pages_words_are_explained(visit, results):
    page = visit(results / "quickstart")
    unfold(page, "Scores").get_by_text("What these columns mean").first.click()
    assert "n.s., for not significant" in page.locator(".help[open]").inner_text()
    page.locator(".lead").get_by_role("link").click()
    assert {"Seed", "Lift", "On-policy distillation"} <= set(page.locator("#terms dt:visible").all_inner_texts())
    assert "`" not in page.locator("main").text_content()


def test_a_run_with_a_model_of_its_own_is_credited_to_that_model(visit, results):
    page, larger = visit(results / "suite"), "HuggingFaceTB/SmolLM2-360M-Instruct"
    sums = task(page, "sums")
    assert larger in page.locator(".lead").inner_text()
    assert "SmolLM2-360M" in sums.locator(".verdict").inner_text()
    assert larger in sums.locator(".who:has(.pick)").inner_text()
    recipe = open_run(sums, "prefilled-360M").locator(".recipe")
    assert recipe.locator("tr:first-child > *").all_text_contents() == ["model", larger]
    assert "135M" not in recipe.text_content()
    (conclusion,) = (found for found in board_of(results / "suite")["conclusions"] if found["task"] == "sums")
    assert (conclusion["recommended"], conclusion["recommended_model"]) == ("prefilled-360M", larger)


def test_the_teacher_gap_has_every_step_and_starts_where_the_proof_says(visit, results):
    run = open_run(task(visit(results / "suite"), "intents"), "opd-3e-4")
    curve = figure(run, "teacher gap")
    assert [len(line.get_attribute("points").split()) for line in curve.locator(".series").all()] == [12] * 3
    starts = re.findall(r"from (\S+) to", curve.locator(".legend").inner_text())
    proved = re.findall(r"by the teacher, \D*([\d.]+)", run.inner_text())
    assert list(map(float, starts)) == pytest.approx(list(map(float, proved)), rel=0.01)
    assert "KL" in curve.locator(".note").inner_text()
    sampled = figure(open_run(visit(results / "cross-tokenizer"), "opd"), "teacher gap").inner_text()
    assert ("squared difference" in sampled, "KL" in sampled) == (True, False)


def test_the_first_chart_compares_methods_and_the_average_crowns_no_run_by_default(visit, results):
    page, rows = visit(results / "suite"), board_of(results / "suite")["rows"]
    names = page.locator("figure").first.locator(".who > :first-child").all_inner_texts()
    assert names == [row["run"] for row in rows if row["task"] == "intents"]
    average = unfold(page, "Average across tasks")
    assert column(average, "Run") == ["warmup", "base"]
    assert "Rank" not in average.locator("th").all_text_contents()


def test_unparsed_replies_are_said_to_be_the_base_models(visit, results):
    sentences = re.findall(r"[^.\n]*100% of[^.\n]*unparsed", task(visit(results / "suite"), "intents").text_content())
    assert sentences
    assert all("the base model's replies" in sentence for sentence in sentences)


def test_a_cost_without_the_teachers_work_says_so(visit, results):
    page = visit(results / "cross-tokenizer")
    rows = {row["run"]: row for row in board_of(results / "cross-tokenizer")["rows"]}
    caveat = rows["opd"]["cost_caveat"]
    assert "teacher" in caveat
    assert "teacher" in page.locator(".reasons li", has_text="core-seconds").inner_text()
    costs = figure(unfold(page, "Cost"), "Score against cost")
    assert costs.locator(".row:has(.caveat) b, .caveat").all_inner_texts() == ["opd", caveat]
    assert costs.locator(".row:has(b:text('teacher')) .value").inner_text() == "not trained here"


def test_every_score_says_what_it_measures(visit, results):
    page = visit(results / "suite")
    for name, measure in (("intents", "accuracy"), ("slots", "F1"), ("descriptions", "chrF")):
        card = task(page, name)
        assert measure in card.locator(".measure").inner_text()
        assert measure in unfold(card, "Scores").locator("th", has_text="Score").first.text_content()
        assert measure in open_run(card, "base").locator(".note").first.inner_text()
    assert "chrF" in visit(results / "index.html").locator(".finding", has_text="descriptions").first.inner_text()


def test_a_warned_run_is_marked_in_the_ranking_and_on_its_panel(visit, results):
    card = task(visit(results / "suite"), "intents")
    rows = [row for row in board_of(results / "suite")["rows"] if row["task"] == "intents"]
    warned = {row["run"]: row["warnings"] for row in rows if row["warnings"]}
    assert 0 < len(warned) < len(rows)
    assert card.locator(".scores .who:has(.flag) > :first-child").all_inner_texts() == list(warned)
    assert unfold(card, "Scores").locator("tr:has(.flagged) .name").all_inner_texts() == list(warned)
    titles = card.locator(".run > summary:has(.flag) span").all_text_contents()
    assert [title.split()[2] for title in titles] == list(warned)
    card.locator(".scores .row", has_text="grpo-3e-4").locator(".flag").click()
    codes = card.locator(".warning:visible small").all_inner_texts()
    assert codes == [f"({warning['code']})" for warning in warned["grpo-3e-4"]]


def test_each_cost_lies_under_its_own_runs_name(visit, results):
    costs = figure(unfold(task(visit(results / "suite"), "intents"), "Cost"), "Score against cost")
    rows = [row for row in board_of(results / "suite")["rows"] if row["task"] == "intents"]
    assert costs.locator(".who b").all_inner_texts() == [row["run"] for row in rows]
    names, tracks, bars = (boxes(costs.locator(part)) for part in (".who", ".track", ".bar"))
    edges = [box[edge] for pair in zip(names, bars, strict=True) for box in pair for edge in ("top", "bottom")]
    assert edges == sorted(edges)
    work = [row["work_seconds"] or 0 for row in rows]
    shares = [bar["width"] / track["width"] for bar, track in zip(bars, tracks, strict=True)]
    assert shares == pytest.approx([seconds / max(work) for seconds in work], abs=0.01)


@pytest.mark.parametrize("place", [".scores", ".ranking table"])
def test_going_back_from_a_run_returns_the_focus_to_its_link(visit, results, place):
    page = visit(results / "suite")
    card = task(page, "slots")
    unfold(card, "Scores")
    link, title = (
        card.locator(place).get_by_role("link", name="warmup", exact=True).first,
        ".run:has(:target) > summary",
    )
    link.press("Enter")
    for _ in range(2):
        expect(card.locator(title)).to_be_focused()
        expect(card.locator(title)).to_be_in_viewport()
        page.go_back()
        expect(link).to_be_focused()
        expect(link).to_be_in_viewport()
        page.go_forward()


def test_a_page_leads_back_to_the_index_unless_it_was_taken_out_of_its_folder(visit, results, tmp_path):
    page = visit(results / "two models #1")
    page.get_by_role("link", name="All results").click()
    expect(page).to_have_title("Results · tuneproof")
    shutil.copy(results / "suite" / "leaderboard.html", tmp_path)
    expect(visit(tmp_path).get_by_text("All results")).to_be_hidden()


def test_without_javascript_a_link_still_opens_its_run(browser, results):
    page = browser.new_page(offline=True, java_script_enabled=False)
    page.goto((results / "quickstart" / "leaderboard.html").as_uri())
    assert open_run(task(page, "sums"), "sft").locator(".proof").is_visible()
    page.close()


def test_each_runs_command_shows_its_wrong_answers(visit, published, monkeypatch):
    page = visit(published)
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


def test_with_two_models_every_run_can_be_identified(visit, results):
    page = visit(results / "two models #1")
    unfold(page, "Cost")
    for place in (".scores .who", ".costs .who", ".run > summary"):
        names = [" ".join(name.split()) for name in page.locator(place).all_text_contents()]
        assert len(set(names)) == 15
        assert sum("SmolLM2-135M" in name for name in names) == sum("SmolLM2-360M" in name for name in names) == 7
    assert "SmolLM2-360M" in page.locator(".verdict").inner_text()
    assert "SmolLM2-360M" in page.locator(".who:has(.pick)").inner_text()


def test_a_training_curve_has_axes_units_and_a_true_legend(visit, results):
    run = open_run(visit(results / "cross-tokenizer-teacher"), "sft")
    record = results / "cross-tokenizer-teacher" / "records" / run.locator(".panel").get_attribute("id")
    training = json.loads(record.read_text())["training"]
    steps, (first, *_, last) = training["steps"], training["curves"]["loss"]
    curve = figure(run, "loss")
    assert curve.locator(".y-title, .x-title").all_inner_texts() == ["loss (nats per token)", "Training step"]
    assert first > last
    assert f"from {first:.3g} to {last:.3g}" in curve.inner_text()
    step, loss = values_of_dots(curve)["seed 0"]
    assert (step, loss) == (pytest.approx(steps, rel=0.02), pytest.approx(last, abs=first / 40))


def test_a_local_model_goes_by_its_name(visit, published, model):
    page = visit(published)
    assert f"The model is {model.name}." in page.locator(".lead").inner_text()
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
    expect(page.locator("#unscored")).to_be_in_viewport()
    assert "flat" not in column(page, "Run")
    page.locator("#unscored").get_by_role("link", name="flat").click()
    expect(page.locator(":target .proof .fails").first).to_be_visible()


def test_numbers_with_text_sort_by_value_and_empty_cells_come_last(visit, tmp_path):
    values = ["learning_rate = 5e-05", "learning_rate = 0.0002", "learning_rate = 0.001", "limit = 50", "limit = 200"]
    scores = {"run-10": right(9, 8), "run-9": right(100, 99), "run-100": right(30, 31)}
    runs = [Scored("t", "base", right(20)), *(Scored("t", name, seeds) for name, seeds in scores.items())]
    runs += [Scored("t", "run-9", right(5), role="candidate", variant=variant) for variant in reversed(values)]
    write_tables(tmp_path, leaderboard_of(tmp_path, *runs))
    page = visit(tmp_path)
    unfold(page, "Scores")

    def runs_by(heading):
        page.get_by_role("button", name=heading).first.click()
        return column(page, "Run")

    assert runs_by("Run") == ["base", "run-9", "run-10", "run-100"]
    assert runs_by("Each seed") == ["run-10", "run-100", "run-9", "base"]
    assert runs_by("Score") == ["run-9", "run-100", "base", "run-10"]
    assert runs_by("Lift over base") == ["run-9", "run-100", "run-10", "base"]
    assert runs_by("Lift over base") == ["run-10", "run-100", "run-9", "base"]
    sweeps = page.locator(".more", has_text="Sweeps")
    unfold(page, "Cost and tuning")
    sweeps.get_by_role("button", name="Values").click()
    assert column(sweeps, "Values") == values


def test_validation_curves_end_where_their_runs_did(visit, results):
    plot = figure(unfold(visit(results / "full"), "Cost and tuning"), "Validation score against cost")
    ends = {"grpo": (150, 90), "sft": (60, 80), "opd": (120, 60)}
    assert values_of_dots(plot) == {run: pytest.approx(end, abs=1) for run, end in ends.items()}
    numbers = plot.locator(".plot .dot").all_inner_texts()
    assert dict(zip(numbers, ends, strict=True)) == {
        entry.locator(".dot").inner_text(): entry.locator("b").inner_text() for entry in plot.locator("li").all()
    }


def test_a_sweep_shows_each_candidate_and_the_chosen_one(visit, results):
    page = visit(results / "full")
    tuning = unfold(page, "Cost and tuning")
    sweeps = tuning.locator(".more", has_text="Sweeps")
    assert column(sweeps, "Values") == ["limit = 50", "limit = 200", "limit = 1000"]
    assert column(sweeps, "Chosen") == ["", "", "yes"]
    examples = figure(tuning, "Score against examples")
    assert examples.locator(".ticks span").all_inner_texts() == ["10", "100", "1,000"]
    assert examples.locator(".series").get_attribute("points").split() == ["34.9,51.2", "65.1,82.5", "100,97.5"]
    assert "with limit = 1000" in open_run(task(page, "intents"), "sft").inner_text()


def test_each_seed_lies_at_its_score(visit, results):
    shaky = visit(results / "full").locator(".scores .row", has_text="opd")
    (track,) = boxes(shaky.locator(".track"))
    seeds = [100 * (x - track["x"]) / track["width"] for x, _ in centres(shaky.locator(".dot"))]
    assert seeds == pytest.approx([85, 9, 80], abs=1)


def test_the_keyboard_opens_a_run_compares_its_recipe_and_sorts(visit, published):
    page = visit(published)

    def tab_to(selector):
        for _ in range(100):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
                return
        pytest.fail(f"Tab never reaches {selector}")

    tab_to(".ranking > summary")
    page.keyboard.press("Enter")
    tab_to('button:text("Score")')
    for key, descending in (("Enter", True), ("Space", False)):
        page.keyboard.press(key)
        scores = [float(text.rstrip("%")) for text in column(page, "Score (accuracy)")]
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
