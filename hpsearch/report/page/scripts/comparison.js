// The plots that compare cards and node counts.

const CARD_SHAPES = ["circle", "rect", "triangle", "rectRot"];

function showComparison(data, slot) {
  const titles = { cost: "Cost", hours: `${data.unit}-hours` };
  for (const [key, title] of Object.entries(titles)) {
    if (slot(key)) plotOn(slot(key), () => optionsPlot(data, key, title))();
  }
}

/** Cost and hours are proportional to days, so an interval slants along the line through the origin. */
function optionsPlot(data, key, title) {
  const pointOf = (one) => {
    const at = (days) => [days, (one[key] * days) / one.days];
    const tip = () => [`${counted(one.nodes, "node")} of ${one.card}`, `${figure(one.days)} days`, `${title}: ${figure(one[key])}`];
    return { x: one.days, y: one[key], span: [...at(one.days_low), ...at(one.days_high)], tip, option: one };
  };
  const points = data.options.filter((one) => one[key]).map(pointOf);
  const datasets = [...new Set(data.options.map((one) => one.card))].map((card, at) => ({
    label: card,
    data: points.filter((point) => point.option.card === card),
    borderColor: PALETTE[at % PALETTE.length],
    backgroundColor: colour("paper"),
    borderWidth: 2,
    pointRadius: 5,
    pointHoverRadius: 7,
    pointStyle: CARD_SHAPES[at % CARD_SHAPES.length],
  }));
  const labels = painter("nodes", "afterDatasetsDraw", (ctx, x, y) => {
    Object.assign(ctx, { fillStyle: colour("ink"), textAlign: "right" });
    for (const point of points) ctx.fillText(point.option.nodes, x(point.x) - 9, y(point.y) - 8);
  });
  const [, right] = extent(points.map((point) => point.span[2]));
  const [, top] = extent(points.map((point) => point.span[3]));
  const isNear = data.max_days != null && data.max_days < 3 * right;
  const limits = isNear ? [{ at: data.max_days, label: `max_training_days=${data.max_days}` }] : [];
  return scatterPlot({
    datasets: datasets.filter((series) => series.data.length),
    x: axis("Days to train", { min: 0, suggestedMax: Math.max(right, ...limits.map((limit) => 1.02 * limit.at)) }),
    y: axis(title, { min: 0, suggestedMax: 1.05 * top }),
    plugins: [labels, limitLines(limits), ring(() => points.find((point) => point.option.is_chosen))],
  });
}
