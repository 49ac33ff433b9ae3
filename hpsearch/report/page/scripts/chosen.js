// The chosen layout: its figures, and where its time and memory go on each stage.

function showChosen(search, slot) {
  const { data } = search;
  const kinds = {
    time: { names: data.time_parts, title: `${data.timing.unit} per ${data.timing.noun}`, limits: [] },
    memory: { names: data.memory_parts, title: "GiB at the peak", limits: [{ at: data.usable }] },
  };
  const draws = Object.entries(kinds).map(([kind, about]) =>
    plotOn(slot(kind), () => stackedBars(barsOf(search, kind), about)),
  );
  search.on("choice", () => {
    slot("chosen").replaceChildren(...summaryOf(search));
    slot("stages-caption").textContent = stagesCaption(search);
    slot("stage-tables").replaceChildren(
      ...Object.entries(kinds).map(([kind, about]) => partsTable(barsOf(search, kind), about)),
    );
    for (const draw of draws) draw();
  });
}

function stagesOf(search, layout) {
  return layout.knobs[search.data.knobs.findIndex((knob) => knob.name === "pp")];
}

/** A bar for each stage, or one for the layout where the page does not have its stages. */
function barsOf(search, kind) {
  const layout = search.chosen;
  if (layout.pipeline) {
    return layout.pipeline.stages.map((stage, at) => ({ label: `Stage ${at}`, layers: stage.layers, parts: stage[kind] }));
  }
  const ofStage = kind === "memory" ? "Fullest stage" : search.data.is_training ? "Slowest stage" : "A replica";
  const label = stagesOf(search, layout) > 1 || ofStage === "A replica" ? ofStage : "Each device";
  return [{ label, parts: kind === "time" ? layout.timeParts() : layout.memoryParts() }];
}

/** The parts that take a visible share of some bar, each with its place among all parts. */
function visibleParts(bars, names) {
  const isVisible = ({ at }) => bars.some(({ parts }) => parts[at] > 0.0005 * sum(parts));
  return names.map((name, at) => ({ name, at })).filter(isVisible);
}

function stackedBars(bars, { names, title, limits }) {
  const datasets = visibleParts(bars, names).map(({ name, at }) => ({
    label: name,
    data: bars.map((bar) => bar.parts[at]),
    backgroundColor: PALETTE[at],
    maxBarThickness: 28,
  }));
  if (!datasets.length) return null;
  const [, longest] = extent(bars.map((bar) => sum(bar.parts)));
  const near = limits.filter((limit) => limit.at < 4 * longest);
  const label = ({ dataset, raw, dataIndex }) =>
    `${dataset.label}: ${figure(raw)} (${percent(raw / sum(bars[dataIndex].parts))})`;
  return {
    type: "bar",
    height: Math.min(190 + 24 * bars.length, 700),
    data: { labels: bars.map((bar) => bar.label), datasets },
    plugins: [limitLines(near)],
    options: {
      indexAxis: "y",
      scales: {
        x: axis(title, { stacked: true, max: 1.03 * Math.max(longest, ...near.map((limit) => limit.at)) }),
        y: { stacked: true, grid: { display: false } },
      },
      plugins: { legend: legend({ pointStyle: "rect" }), tooltip: { callbacks: { label } } },
    },
  };
}

function partsTable(bars, { names, title }) {
  const row = (name, cells) =>
    element("tr", {}, element("th", { scope: "row" }, name), cells.map((cell) => element("td", {}, cell)));
  const headings = [element("th", { class: "text" }, `Predicted ${title}`), ...bars.map((bar) => element("th", {}, bar.label))];
  const rows = [
    bars[0].layers == null ? null : row("layers", bars.map((bar) => bar.layers)),
    ...visibleParts(bars, names).map(({ name, at }) => row(name, bars.map((bar) => figure(bar.parts[at])))),
    row("total", bars.map((bar) => figure(sum(bar.parts)))),
  ];
  const table = element("table", {}, element("thead", {}, element("tr", {}, headings)), element("tbody", {}, rows));
  return element("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": `Predicted ${title}` }, table);
}

function summaryOf(search) {
  const layout = search.chosen;
  const interval = layout.interval ? ` (${intervalLevel(layout)} interval: ${intervalText(layout)})` : "";
  const time = [`${perStep(search, layout.time)}${interval} `, badge(layout.timeSource), " · "];
  const chance = layout.fit_chance == null ? "" : ` · ${Math.floor(100 * layout.fit_chance + 1e-9)}% likely to fit`;
  const status = `${layout.rank ? `Row ${layout.rank}` : capitalised(statusOf(layout))}: `;
  return [
    element("p", {}, element("b", {}, status), element("span", { class: "name" }, layout.config_name ?? layout.name)),
    element("p", {}, layout.time ? time : [], `${figure(layout.gib)} GiB `, badge(layout.memorySource), chance),
    ...(layout.reason ? [element("p", { class: "warning" }, `It is not ranked: ${layout.reason}`)] : []),
  ];
}

function stagesCaption(search) {
  const [layout, { data }] = [search.chosen, search];
  const hasStages = stagesOf(search, layout) > 1;
  const modelled = layout.pipeline?.seconds ?? layout.model_time;
  const itemised = counted(Object.keys(data.pipelines).length, "leading layout");
  return sentences(
    "These are the cost model's figures.",
    modelled && Math.abs(layout.time / modelled - 1) > 0.005 &&
      `They add up to ${search.duration(modelled)}, since unlike the time above they take no account of any run.`,
    data.usable < 4 * layout.model_gib && `The dashed line is the limit of ${figure(data.usable)} GiB.`,
    data.is_training && !hasStages && "This layout has one stage, so it has no pipeline to draw.",
    data.is_training && hasStages && !layout.pipeline &&
      `This page has the stages and timeline of only the ${itemised} with a pipeline. action=explain shows any layout's stages.`,
    !data.is_training && "Activations include the KV cache.",
  );
}
