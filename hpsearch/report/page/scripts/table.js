// The table of layouts, and the filters that it shares with the plot.

const ROWS_AT_A_TIME = 50;

function showFilters(search, slot) {
  const tests = new Map();
  const control = (label, input, test, attributes = {}) => {
    input.addEventListener("input", () => {
      if (input.value === "") tests.delete(input);
      else tests.set(input, (layout) => test(layout, input.value));
      search.filter((layout) => [...tests.values()].every((one) => one(layout)));
    });
    input.setAttribute("aria-label", label);
    return element("label", attributes, label, input);
  };
  const select = (choices) => element("select", {}, option("", "All"), choices.map((choice) => option(...choice)));
  const present = (valueOf) => [...new Set(search.layouts.map(valueOf))];
  const choice = (label, choices, valueOf) =>
    choices.length > 1 ? [control(label, select(choices), (layout, value) => String(valueOf(layout)) === value)] : [];
  const mentions = (layout, words) => {
    const text = [layout.config_name ?? layout.name, layout.reason, ...layout.settings].join(" ").toLowerCase();
    return words.toLowerCase().split(/\s+/).every((word) => text.includes(word));
  };
  const groupOf = (layout) => (layout.group === "winner" ? "ranked" : layout.group);
  const sourceOf = (layout) => layout.timeSource;
  const number = element("input", { type: "number", min: 0, step: "any", style: "width: 6rem" });

  slot("filters").append(
    control("Name or reason", element("input", { type: "search", size: 14 }), mentions),
    ...choice("Status", present(groupOf).map((group) => [group, GROUPS[group].label]), groupOf),
    ...choice("Source", present(sourceOf).map((source) => [source, source]), sourceOf),
    ...search.data.knobs.flatMap((knob, at) => {
      const choices = Object.keys(knob.phrases).map((value) => [value, knob.words?.[value] ?? value]);
      return choice(knob.label, choices, (layout) => layout.knobs[at]);
    }),
    control("At most GiB", number, (layout, most) => layout.gib <= Number(most)),
  );
}

function columnsOf(search) {
  const { data, layouts } = search;
  const column = (heading, value, cell = value, isText = false) => ({ heading, value, cell, isText });
  const chooser = (layout) =>
    element("button", { type: "button", "aria-label": `Show ${titleOf(layout)}` }, rankText(layout) || "show");
  const width = (layout) => layout.interval && (layout.interval[1] - layout.interval[0]) / layout.time;
  const interval = (layout) => sourced(intervalText(layout), layout.timeSource);
  return [
    column("Rank", (layout) => layout.place, chooser),
    ...data.knobs.flatMap((knob, at) => (knob.words ? [] : [column(knob.label, (layout) => layout.knobs[at])])),
    column(search.timeHeading, (layout) => layout.time, (layout) => sourced(figure(layout.time), layout.timeSource)),
    layouts.some(width) && column("Interval", width, interval),
    column("GiB", (layout) => layout.gib, (layout) => sourced(figure(layout.gib), layout.memorySource)),
    ...data.figures.map((name, at) => column(name, (layout) => layout.figures[at], (one) => search.figureOf(one, at))),
    layouts.some((layout) => layout.timeSource !== "predicted") &&
      column("Source", (layout) => layout.timeSource, (layout) => badge(layout.timeSource), true),
    column("Status", statusOf, statusOf, true),
    layouts.some((layout) => layout.settings.length) &&
      column("With", (layout) => layout.settings.join(", "), undefined, true),
  ].filter(Boolean);
}

function showTable(search, slot) {
  const [columns, body] = [columnsOf(search), element("tbody")];
  let [order, count, rows] = [[columns[0].value, 1], ROWS_AT_A_TIME, new Map()];
  const aligned = (column) => (column.isText ? { class: "text" } : {});

  const mark = () => rows.forEach((row, layout) => row.setAttribute("aria-current", layout === search.chosen));
  const rowOf = (layout) =>
    element(
      "tr",
      { class: layout.group, onclick: () => search.choose(layout) },
      columns.map((column) => element("td", aligned(column), column.cell(layout))),
    );
  const draw = () => {
    rows = new Map(sortedBy(search.shown, ...order).slice(0, count).map((layout) => [layout, rowOf(layout)]));
    body.replaceChildren(...rows.values());
    const [matching, all] = [search.shown.length, search.layouts.length];
    const of = matching < all ? `${whole(matching)} that match, of ${counted(all, "layout")}` : counted(all, "layout");
    slot("count").textContent = `Showing ${whole(rows.size)} of ${of}.`;
    slot("more").hidden = rows.size === matching;
    mark();
  };
  const headingOf = (column) => {
    const onclick = (event) => {
      order = [column.value, toggleSort(event.target.closest("th"))];
      draw();
    };
    const button = element("button", { type: "button", onclick }, column.heading);
    return element("th", { scope: "col", ...aligned(column) }, button);
  };

  slot("table").append(element("thead", {}, element("tr", {}, columns.map(headingOf))), body);
  slot("more").addEventListener("click", () => {
    count *= 4;
    draw();
  });
  slot("table-caption").textContent = tableCaption(search.layouts);
  search.on("filter", draw);
  search.on("choice", mark);
}

function tableCaption(layouts) {
  const isCorrected = (layout) => !layout.isMeasured && Math.abs(layout.time / layout.model_time - 1) > 0.005;
  return sentences(
    !layouts.some((one) => one.isMeasured) &&
      "A layout without a rank may be faster than a ranked one: close variants of a ranked layout are not ranked again.",
    layouts.some((one) => one.interval && one.isMeasured) &&
      "A measured time has a 95% interval, from the spread between runs.",
    layouts.some((one) => one.interval && !one.isMeasured) && "A predicted time has an 80% interval.",
    layouts.some((one) => one.is_tied && one.rank > 1) && "= marks a tie with row 1.",
    layouts.some((one) => one.memorySource === "traced") &&
      "The memory of the layouts that were tried was traced on fake tensors.",
    layouts.some((one) => one.interval && isCorrected(one)) &&
      "Predictions that have an interval are corrected by your own runs. The rest are from the cost model alone.",
  );
}
