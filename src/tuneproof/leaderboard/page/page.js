"use strict";

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const before = heading.getAttribute("aria-sort");
  const bestIsLargest = heading.classList.contains("number") && heading.textContent !== "Rank";
  const descending = before ? before === "ascending" : bestIsLargest;
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex]);
    // Empty cells come last in either direction.
    if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent;
    const order = a.dataset.order - b.dataset.order;
    return (descending ? -1 : 1) * (Number.isNaN(order) ? a.textContent.localeCompare(b.textContent) : order);
  });
  for (const row of rows) body.append(row);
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
  for (const other of document.querySelectorAll(".run")) if (other !== run) select.add(new Option(titleOf(other), other.id));
  select.addEventListener("change", () => {
    run.querySelector(".difference")?.remove();
    recipe.hidden = Boolean(select.value);
    if (select.value) recipe.after(difference(run, document.getElementById(select.value)));
  });
  recipe.parentNode.before(select);
}

function openRun(hash) {
  const run = document.getElementById(hash.slice(1));
  if (run) run.open = true;
}

document.addEventListener("click", (event) => {
  const heading = event.target.closest(".sortable th");
  if (heading) sortBy(heading);
  if (event.target.hash) openRun(event.target.hash);
});
document.addEventListener("toggle", (event) => offerComparison(event.target), true);
openRun(location.hash);
