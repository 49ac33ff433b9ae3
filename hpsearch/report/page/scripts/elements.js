// Builds elements. Strings become text nodes, so users' text is never read as markup.

function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else made.setAttribute(name, value);
  }
  made.append(...children.flat().filter((child) => child != null));
  return made;
}

const option = (value, text) => element("option", { value }, text);
const badge = (source) => element("span", { class: `badge ${source}` }, source);

/** A figure, which is marked unless it was measured. */
function sourced(text, source) {
  return !text || source === "measured" ? text : element("span", { class: "estimate", title: source }, `≈${text}`);
}

function makeCopyButton(button) {
  const code = button.previousElementSibling;
  button.setAttribute("aria-live", "polite");
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code); // a page that is served without TLS has no clipboard
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
}

/** Marks a heading as the one that is sorted by. Returns 1 for ascending, or -1 if it was ascending already. */
function toggleSort(heading) {
  const direction = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  return direction;
}

/** Rows without a value come last in either direction. */
function sortedBy(rows, valueOf, direction) {
  const known = rows.filter((row) => valueOf(row) != null);
  known.sort((one, other) => direction * ((valueOf(one) > valueOf(other)) - (valueOf(one) < valueOf(other))));
  return [...known, ...rows.filter((row) => valueOf(row) == null)];
}

/** For a table that came as HTML, whose cells have a data-value. */
function makeSortable(table) {
  for (const button of table.querySelectorAll("th button")) {
    const heading = button.closest("th");
    const valueOf = (row) => {
      const { value } = row.cells[heading.cellIndex].dataset;
      return value ? Number(value) : null;
    };
    const body = table.tBodies[0];
    button.addEventListener("click", () => body.append(...sortedBy([...body.rows], valueOf, toggleSort(heading))));
  }
}
