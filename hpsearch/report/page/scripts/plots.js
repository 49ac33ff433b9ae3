// What every plot shares: Chart.js in the page's colours, and the marks that it does not draw itself.

const PALETTE = [
  "#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#76b7b2",
  "#edc948", "#ff9da7", "#9c755f", "#86bcf0", "#a8a29e", "#6f63c9",
];

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const shortNumber = (value) => value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 4 });

/** Returns a function that draws the plot anew. `describe` gives its Chart.js config, or nothing to hide it. */
function plotOn(canvas, describe) {
  const draw = () => {
    Chart.getChart(canvas)?.destroy();
    Object.assign(Chart.defaults, { color: colour("faint"), borderColor: colour("line") });
    Object.assign(Chart.defaults, { animation: false, maintainAspectRatio: false });
    Chart.defaults.font.family = getComputedStyle(canvas).fontFamily;
    const config = describe();
    canvas.parentNode.hidden = !config;
    if (config?.height) canvas.parentNode.style.height = `${config.height}px`;
    if (config) new Chart(canvas, config);
  };
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  return draw;
}

function axis(title, more = {}) {
  // A logarithmic axis is labelled only at 1, 2 and 5 times each power of ten.
  const isRound = (value) => /^[125]\.00/.test(value.toExponential(2));
  const callback = (value) => (more.type !== "logarithmic" || isRound(value) ? shortNumber(value) : null);
  const ticks = { callback, maxRotation: 0, includeBounds: false };
  return { type: "linear", title: { display: true, text: title }, ticks, grid: { color: colour("line") }, ...more };
}

function legend(labels = {}) {
  return { position: "bottom", labels: { usePointStyle: true, boxWidth: 8, boxHeight: 8, ...labels } };
}

/** A plugin that paints inside the plot's area, in one of Chart.js's hooks. */
function painter(id, hook, paint) {
  return {
    id,
    [hook]({ ctx, chartArea: area, scales }) {
      ctx.save();
      ctx.beginPath();
      ctx.rect(area.left, area.top, area.width + 1, area.height);
      ctx.clip();
      ctx.font = `12px ${Chart.defaults.font.family}`;
      paint(ctx, (x) => scales.x.getPixelForValue(x), (y) => scales.y.getPixelForValue(y), area);
      ctx.restore();
    },
  };
}

function stroke(ctx, style, ...ends) {
  ctx.strokeStyle = style;
  ctx.beginPath();
  ctx.moveTo(...ends.slice(0, 2));
  ctx.lineTo(...ends.slice(2));
  ctx.stroke();
}

/** Vertical lines, each as { at, label }. A label stands at the foot of its line, to its right if there is room. */
function limitLines(limits) {
  return painter("limits", "afterDatasetsDraw", (ctx, x, _, area) => {
    ctx.setLineDash([5, 4]);
    for (const { at } of limits) stroke(ctx, colour("red"), x(at), area.top, x(at), area.bottom);
    limits.forEach(({ at, label }, place) => {
      if (!label || x(at) > area.right + 1 || x(at) < area.left) return;
      const width = ctx.measureText(label).width;
      const left = x(at) + width + 10 < area.right ? x(at) + 6 : x(at) - 6 - width;
      const foot = area.bottom - 6 - 17 * place;
      Object.assign(ctx, { fillStyle: colour("paper"), globalAlpha: 0.8 });
      ctx.fillRect(left - 2, foot - 12, width + 4, 16);
      Object.assign(ctx, { fillStyle: colour("red"), globalAlpha: 1 });
      ctx.fillText(label, left, foot);
    });
  });
}

/** Draws the `span` of each point that has one, as [x, y, x, y]. */
const INTERVALS = {
  id: "intervals",
  beforeDatasetDraw(chart, { index }) {
    const { data, borderColor } = chart.data.datasets[index];
    painter("", "paint", (ctx, x, y) => {
      ctx.globalAlpha = 0.55;
      for (const { span } of data.filter((point) => point.span)) {
        const ends = [x(span[0]), y(span[1]), x(span[2]), y(span[3])];
        stroke(ctx, borderColor, ...ends);
        for (const [across, up] of [ends.slice(0, 2), ends.slice(2)]) stroke(ctx, borderColor, across - 3, up, across + 3, up);
      }
    }).paint(chart);
  },
};

/** A ring round the point that `find` returns, if it returns one. */
function ring(find) {
  return painter("ring", "afterDatasetsDraw", (ctx, x, y) => {
    const point = find();
    if (!point) return;
    Object.assign(ctx, { strokeStyle: colour("ink"), lineWidth: 2 });
    ctx.beginPath();
    ctx.arc(x(point.x), y(point.y), 11, 0, 2 * Math.PI);
    ctx.stroke();
  });
}

function dashedLine(label, points) {
  const style = { borderColor: colour("faint"), borderWidth: 1, borderDash: [5, 4], pointStyle: "line" };
  return { label, data: points, showLine: true, pointRadius: 0, pointHitRadius: 0, order: 99, ...style };
}

/** The config of a scatter plot, whose points may have a `span` and a `tip` that returns lines of text. */
function scatterPlot({ datasets, x, y, plugins = [], onPick }) {
  const pick = (_, found, chart) => {
    const points = found.map(({ datasetIndex, index }) => chart.data.datasets[datasetIndex].data[index]);
    const point = points.find((one) => one.tip);
    if (point) onPick?.(point);
  };
  const tooltip = {
    displayColors: false,
    filter: (item, at) => item.raw.tip && at < 3,
    callbacks: { title: () => "", label: (item) => item.raw.tip() },
  };
  return {
    type: "scatter",
    data: { datasets },
    plugins: [INTERVALS, ...plugins],
    options: {
      scales: { x, y },
      interaction: { mode: "nearest", intersect: false },
      onClick: pick,
      plugins: { legend: legend(), tooltip },
    },
  };
}
