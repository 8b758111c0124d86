"use strict";

const NUMBER = /((?:(?<!\w)-)?\d+(?:\.\d+)?(?:e[-+]?\d+)?)/;

// Numbers within text count by their value, so "limit = 50" comes before "limit = 200", and 5e-05 before 0.001.
function compareText(first, second) {
  const [a, b] = [first, second].map((text) => text.split(NUMBER));
  for (let index = 0; index < Math.min(a.length, b.length); index++) {
    const order = index % 2 ? a[index] - b[index] : a[index].localeCompare(b[index]);
    if (order) return order;
  }
  return a.length - b.length;
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const before = heading.getAttribute("aria-sort");
  const bestIsLargest = heading.classList.contains("number") && heading.textContent !== "Rank";
  const descending = before ? before === "ascending" : bestIsLargest;
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  // In either direction, numbers come first, then text, and then empty cells.
  const group = (cell) => (cell.dataset.order ? 0 : cell.textContent ? 1 : 2);
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex]);
    const order = group(a) ? compareText(a.textContent, b.textContent) : a.dataset.order - b.dataset.order;
    return group(a) - group(b) || (descending ? -order : order);
  });
  for (const row of rows) body.append(row);
}

// A table that is too wide for the screen becomes a list of cards, in which each value has its heading.
function fitTables(within) {
  const boxes = [...within.querySelectorAll(".table")];
  for (const box of boxes) box.classList.remove("stacked");
  for (const box of boxes.filter((box) => box.scrollWidth > box.clientWidth)) {
    const { tHead, tBodies } = box.firstElementChild;
    const headings = [...tHead.rows[0].cells].map((cell) => cell.textContent);
    for (const row of tBodies[0].rows) [...row.cells].forEach((cell, column) => (cell.dataset.heading = headings[column]));
    box.classList.add("stacked");
  }
}

// The items of `tuneproof show` have four columns, of which the last is the score, and then two for each other run.
function filterItems() {
  const [search, rival, which] = ["search", "rival", "which"].map((id) => document.getElementById(id));
  const table = document.querySelector(".items table");
  const [ours, theirs] = [3, 3 + 2 * rival.selectedIndex];
  for (const option of [...which.options].slice(2)) option.disabled = theirs === ours;
  if (which.selectedOptions[0].disabled) which.value = "all";
  for (const row of table.rows) {
    [...row.cells].forEach((cell, column) => (cell.hidden = column > ours && column !== theirs && column !== theirs - 1));
  }
  const rows = [...table.tBodies[0].rows];
  for (const row of rows) {
    const lead = row.cells[ours].dataset.order - row.cells[theirs].dataset.order;
    const fits = { all: true, wrong: row.cells[ours].matches(".wrong"), better: lead > 0, worse: lead < 0 }[which.value];
    const text = [...row.cells].map((cell) => (cell.hidden ? "" : cell.textContent)).join("\n");
    row.hidden = !(fits && text.toLowerCase().includes(search.value.toLowerCase()));
  }
  document.querySelector("output").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length} items`;
  fitTables(document);
}

function recipeOf(run) {
  return new Map([...run.querySelector(".recipe").rows].map((row) => [row.cells[0].textContent, row.cells[1].textContent]));
}

function difference(run, other) {
  const [recipe, otherRecipe] = [run, other].map(recipeOf);
  const table = Object.assign(document.createElement("table"), { className: "recipe difference" });
  const fields = [...new Set([...recipe.keys(), ...otherRecipe.keys()])].filter((field) => recipe.get(field) !== otherRecipe.get(field));
  const lines = fields.map((field) => [field, recipe.get(field) ?? "–", otherRecipe.get(field) ?? "–"]);
  for (const line of [["", "this run", titleOf(other)], ...lines]) {
    const row = table.insertRow();
    line.forEach((text, column) => row.append(Object.assign(document.createElement(column ? "td" : "th"), { textContent: text })));
  }
  return table;
}

function titleOf(run) {
  return run.querySelector("summary span").textContent;
}

// Built when a run is first opened: a list of all runs in every run would grow with their square.
function offerComparison(run) {
  if (run.querySelector("select")) return;
  const recipe = run.querySelector(".recipe");
  const select = document.createElement("select");
  select.ariaLabel = "Compare this recipe with another";
  select.add(new Option("Compare with…", ""));
  for (const other of document.querySelectorAll(".run")) if (other !== run) select.add(new Option(titleOf(other), other.querySelector(".panel").id));
  select.addEventListener("change", () => {
    run.querySelector(".difference")?.remove();
    recipe.hidden = Boolean(select.value);
    if (select.value) recipe.after(difference(run, document.getElementById(select.value).parentElement));
  });
  recipe.before(select);
}

// Open the folds around a link's target, which not every browser does, and put the focus there.
function reveal(hash) {
  const fold = document.getElementById(hash.slice(1))?.closest("details");
  for (let each = fold; each; each = each.parentElement.closest("details")) each.open = true;
  // Following the link moves the focus too, so this waits for that.
  if (fold) setTimeout(() => fold.querySelector("summary").focus({ preventScroll: true }));
}

// Each entry of the history remembers the link by which it was left, so that Back returns the focus to it.
const followed = [];
addEventListener("popstate", ({ state }) => {
  if (followed[state]) setTimeout(() => followed[state].focus());
  else reveal(location.hash);
});
document.addEventListener("click", ({ target }) => {
  const [heading, link] = [target.closest(".sortable th"), target.closest("a[href^='#']")];
  if (heading) sortBy(heading);
  if (link) {
    history.replaceState(link.hash === location.hash ? null : followed.push(link) - 1, "");
    reveal(link.hash);
  }
});
document.addEventListener("toggle", ({ target }) => (target.matches(".run") ? offerComparison(target) : fitTables(target)), true);
// A phone changes the window's height while it scrolls, and that must not move the tables.
let width = innerWidth;
addEventListener("resize", () => {
  if (width !== innerWidth) fitTables(document);
  width = innerWidth;
});
if (document.querySelector(".filters")) {
  document.addEventListener("input", filterItems);
  filterItems();
}
fitTables(document);
reveal(location.hash);
// A page that was taken out of its pipeline's folder has no index above it.
const home = document.querySelector(".home");
if (home) home.hidden = decodeURIComponent(location.pathname).split("/").at(-2) !== home.dataset.folder;
