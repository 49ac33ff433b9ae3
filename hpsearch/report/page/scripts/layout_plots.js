// The plots in which each point is a layout.

const WIDE_RANGE = 12; // of memory, beyond which its axis is logarithmic

/** One dataset for each group and source. Only a layout whose time was measured is drawn solid. */
function layoutSeries(search, points) {
  const tipOf = (layout) => () => [
    ...titleOf(layout).match(/.{1,44}/g),
    layout.time ? `${perStep(search, layout.time)}, ${layout.timeSource}` : "no time",
    `${figure(layout.gib)} GiB, ${layout.memorySource}`,
  ];
  const sources = [...new Set(points.map((point) => point.layout.timeSource))];
  return Object.entries(GROUPS).flatMap(([group, { label, colour: name, radius, shape }], order) =>
    sources.flatMap((source) => {
      const own = points.filter(({ layout }) => layout.series === group && layout.timeSource === source);
      const series = {
        label: `${label} (${source})`,
        data: own.map((point) => ({ ...point, tip: tipOf(point.layout) })),
        order,
        borderColor: colour(name),
        backgroundColor: source === "measured" ? colour(name) : radius > 2 ? colour("paper") : "transparent",
        borderWidth: radius > 2 ? 2 : 1,
        pointRadius: radius,
        pointHoverRadius: radius + 2,
        pointStyle: shape ?? "circle",
      };
      return own.length ? [series] : [];
    }),
  );
}

/** `describe` gives the points, the axes, and any lines and limits. Choosing a point chooses its layout. */
function plotLayouts(search, canvas, describe) {
  const draw = plotOn(canvas, () => {
    const { points, x, y, lines = [], limits = [] } = describe();
    const plugins = [limitLines(limits), ring(() => points.find((point) => point.layout === search.chosen))];
    const onPick = (point) => search.choose(point.layout);
    return scatterPlot({ datasets: [...layoutSeries(search, points), ...lines], x, y, plugins, onPick });
  });
  search.on("choice", () => Chart.getChart(canvas)?.draw());
  return draw;
}

function showSpeedPlot(search, slot) {
  const { data } = search;
  const pointOf = (layout) => {
    const [x, y] = [layout.gib, layout.speed ?? 0];
    // Under traffic, throughput does not follow from the time of a request.
    const ends = layout.interval?.[0] && !data.has_traffic && layout.interval.map((time) => (y * layout.time) / time);
    return { x, y, layout, span: ends && [x, ends[0], x, ends[1]] };
  };
  const everything = (points) => {
    const [least, most] = extent([...points.map((point) => point.x).filter(Boolean), data.capacity]);
    const [, top] = extent(points.map((point) => point.span?.[1] ?? point.y));
    const x = most > WIDE_RANGE * least ? { type: "logarithmic", min: least / 1.2, max: most * 1.2 } : { min: 0 };
    return [{ suggestedMax: most * 1.03, ...x }, { min: 0, suggestedMax: top * 1.03 }];
  };
  const nearTheBest = () => {
    const best = search.layouts.filter((layout) => layout.result).slice(0, 12).map(pointOf);
    const [left, right] = extent(best.map((point) => point.x));
    const [low, high] = extent(best.flatMap(({ y, span }) => (span ? [span[1], span[3]] : [y])));
    return [{ min: left * 0.85, max: right * 1.12 }, { min: low * 0.97, max: high * 1.03 }];
  };
  const limits = [{ at: data.capacity, label: `device: ${figure(data.capacity)} GiB` }];
  if (data.usable < data.capacity) limits.unshift({ at: data.usable, label: `limit: ${figure(data.usable)} GiB` });

  const draw = plotLayouts(search, slot("speed"), () => {
    const points = search.shown.map(pointOf);
    const [x, y] = slot("zoom").value === "best" ? nearTheBest() : everything(points);
    const title = `Peak memory, GiB${x.type ? " (logarithmic)" : ""}`;
    return { points, limits, x: axis(title, x), y: axis(data.speed.title, y) };
  });
  slot("zoom").addEventListener("input", draw);
  search.on("filter", draw);

  slot("speed").tabIndex = 0;
  slot("speed").addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const next = step && search.shown[search.shown.indexOf(search.chosen) + step];
    if (next) search.choose(next);
  });
  const some = (test) => search.layouts.some(test);
  slot("speed-caption").textContent = sentences(
    "Each point is a layout, and choosing one shows it below.",
    some((one) => one.isMeasured) ? "Solid points were timed, and all others are predictions." : "No point was timed.",
    some((one) => one.isMeasured && one.memorySource === "predicted") &&
      "Where a run reported no peak memory, the predicted peak is drawn.",
    some((one) => one.group === "failed") && "A layout that failed its trial is drawn where it was predicted to be.",
    some((one) => one.interval) && !data.has_traffic && "Bars are the intervals of the table.",
    some((one) => !one.speed) && "A layout without a speed lies on the axis.",
    data.usable < data.capacity && "The limit is the device's memory less memory_headroom.",
  );
}

/** The chart that a serving search describes, with its frontier and its limit. */
function showTradeOff(search, slot) {
  const chart = search.data.trade_off;
  const points = chart.points.map(([x, y, label]) => ({ x, y, layout: search.byName.get(label.split(":")[0]) }));
  const isLimit = (line) => line.points.some(([, y]) => y == null);
  const limits = chart.lines.filter(isLimit).map((line) => ({ at: line.points[0][0], label: line.label }));
  const right = 1.03 * Math.max(0, ...limits.map((limit) => limit.at));
  const lineOf = (line) => dashedLine(line.label, line.points.map(([x, y]) => ({ x, y })));
  plotLayouts(search, slot("trade-off"), () => ({
    points,
    limits,
    lines: chart.lines.filter((line) => !isLimit(line)).map(lineOf),
    x: axis(chart.x, { min: 0, suggestedMax: right, grace: "3%" }),
    y: axis(chart.y, { min: 0, grace: "5%" }),
  }))();
}

function showAccuracy(search, slot) {
  const points = search.layouts
    .filter((layout) => layout.isMeasured)
    .map((layout) => {
      const [x, ends] = [layout.model_time, layout.interval];
      return { x, y: layout.time, layout, span: ends && [x, ends[0], x, ends[1]] };
    });
  const [, reach] = extent(points.map(({ x, y }) => Math.min(x, y)));
  const [, top] = extent(points.map(({ y, span }) => span?.[3] ?? y));
  plotLayouts(search, slot("accuracy"), () => ({
    points,
    lines: [dashedLine("equal", [0, reach].map((at) => ({ x: at, y: at })))],
    x: axis(`Predicted ${search.timeHeading}`, { min: 0, grace: "5%" }),
    y: axis(`Measured ${search.timeHeading}`, { min: 0, suggestedMax: top * 1.05 }),
  }))();
}
