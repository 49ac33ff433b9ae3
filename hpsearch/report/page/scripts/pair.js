// Two layouts side by side: the chosen one (A), and another (B).

const MOST_RIVALS = 200;

function showPair(search, slot) {
  const { layouts } = search;
  slot("pair").hidden = layouts.length < 2;
  if (layouts.length < 2) return;
  const select = slot("rival");
  const offer = (layout) => select.append(option(layout.place, titleOf(layout)));
  const own = layouts.find((layout) => layout.is_own);
  new Set([...layouts.slice(0, MOST_RIVALS), own ?? layouts[0]]).forEach(offer);
  let pinned;

  const draw = () => {
    // Until the reader picks B, it is row 1, or for row 1 itself the user's own layout or the runner-up.
    const a = search.chosen;
    const b = pinned ?? [layouts[0], own, layouts[1]].find((layout) => layout && layout !== a);
    select.value = b.place;
    const { verdict, causes = [], remarks = "" } = explain(search, a, b);
    slot("reasons").replaceChildren(
      element("p", { class: "lead" }, verdict),
      element("ul", {}, causes.map(({ name, text }) => element("li", {}, element("b", {}, `${name}: `), text))),
      element("p", {}, remarks),
      ...Object.entries({ A: a, B: b }).map(([letter, layout]) =>
        element("p", { class: "faint" }, `${letter} is `, element("span", { class: "name" }, titleOf(layout))),
      ),
    );
    slot("pair-table").replaceChildren(...pairTable(search, [a, b]));
  };
  select.addEventListener("input", () => {
    pinned = layouts[select.value];
    draw();
  });
  slot("pin").addEventListener("click", () => {
    pinned = search.chosen;
    if (!select.querySelector(`[value="${pinned.place}"]`)) offer(pinned);
    draw();
  });
  search.on("choice", draw);
}

function pairTable(search, pair) {
  const { data } = search;
  const section = (title) => element("tr", { class: "section" }, element("th", { colspan: 3 }, title));
  const row = (name, cellOf, attributes = {}) =>
    element("tr", attributes, element("th", { scope: "row" }, name), pair.map((one) => element("td", {}, cellOf(one))));
  const parts = (names, partsOf) =>
    visibleParts(pair.map((layout) => ({ parts: partsOf(layout) })), names).map(({ name, at }) =>
      row(name, (layout) => sourced(figure(partsOf(layout)[at]), "predicted")),
    );
  const differing = data.knobs.flatMap((knob, at) => {
    const cellOf = (layout) => knob.words?.[layout.knobs[at]] ?? layout.knobs[at];
    return pair[0].knobs[at] === pair[1].knobs[at] ? [] : [row(knob.label, cellOf, { class: "differs" })];
  });
  const extras = (layout) => (layout.extras ?? []).join(", ");
  if (extras(pair[0]) !== extras(pair[1])) differing.push(row("Extra knobs", extras, { class: "differs" }));
  const body = [
    row("Source", (layout) => badge(layout.timeSource)),
    row(search.timeHeading, (layout) => sourced(figure(layout.time), layout.timeSource)),
    row(data.figures[data.speed.figure], (layout) => search.figureOf(layout, data.speed.figure)),
    row("GiB", (layout) => sourced(figure(layout.gib), layout.memorySource)),
    ...(differing.length ? [section("Settings that differ"), ...differing] : []),
    section(`Predicted ${search.timeHeading}`),
    ...parts(data.time_parts, (layout) => layout.timeParts()),
    section("Predicted GiB"),
    ...parts(data.memory_parts, (layout) => layout.memoryParts()),
  ];
  const headings = [element("td"), ...["A", "B"].map((letter) => element("th", { scope: "col" }, letter))];
  return [element("thead", {}, element("tr", {}, headings)), element("tbody", {}, body)];
}
