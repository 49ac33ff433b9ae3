// The timeline of the chosen layout's pipeline over one step.

const MOST_PASSES = 200_000;
const MOST_LEGIBLE_PASSES = 150; // on one stage
const PASS_KINDS = {
  F: { label: "forward", fill: "#3b73b9" },
  B: { label: "backward", fill: "#2f8a57" },
  I: { label: "backward, for inputs", fill: "#1f8a8a" },
  W: { label: "backward, for weights", fill: "#b8741a" },
  closing: { label: "DP communication and optimizer", fill: "#6f63c9" },
};

function showTimeline(search, slot) {
  let [pipeline, run] = [];
  const draw = plotOn(slot("timeline"), () => run && timelinePlot(pipeline, run, slot("span").value));
  slot("span").addEventListener("input", draw);
  search.on("choice", () => {
    pipeline = search.chosen.pipeline;
    const count = pipeline && 2 * pipeline.micro_batches * sum(pipeline.stages.map((stage) => stage.chunks.length));
    run = pipeline && count <= MOST_PASSES ? simulate(pipeline) : null;
    slot("span").value = count > MOST_LEGIBLE_PASSES * pipeline?.stages.length ? "start" : "whole";
    slot("pipeline").hidden = !pipeline;
    const why = count > MOST_PASSES ? `its step has ${whole(count)} passes` : "its micro-batches do not fill its rounds";
    slot("timeline-caption").textContent = run ? timelineCaption(pipeline, run) : `It is not drawn, since ${why}.`;
    draw();
  });
}

function timelinePlot(pipeline, run, span) {
  const [stages, chunks] = [pipeline.stages.length, pipeline.stages[0].chunks.length];
  const end = run.end + pipeline.closing;
  const closing = pipeline.stages.map((_, stage) => ({ kind: "closing", stage, chunk: 0, start: run.end, end }));
  const blocks = [...run.passes, ...closing];
  const right = 1.01 * Math.max(end, pipeline.seconds);
  const width = Math.min(0.4, (1.5 * stages) / pipeline.micro_batches) * run.end;
  const [min, max] = { whole: [0, right], start: [0, width], end: [run.end - width, right] }[span];

  const paint = painter("passes", "beforeDatasetsDraw", (ctx, x, y) => {
    Object.assign(ctx, { textAlign: "center", textBaseline: "middle", font: `10px ${Chart.defaults.font.family}` });
    for (const block of blocks.filter((one) => one.end > min && one.start < max)) {
      const [left, top] = [x(block.start), y(block.stage - 0.42)];
      const [across, down] = [x(block.end) - left, y(block.stage + 0.42) - top];
      ctx.globalAlpha = 1 - (0.4 * block.chunk) / Math.max(chunks - 1, 1);
      ctx.fillStyle = PASS_KINDS[block.kind].fill;
      ctx.fillRect(left, top, across - (across > 3 ? 0.7 : 0), down);
      if (block.kind === "closing" || down < 12 || across < 2 + 6 * String(block.batch + 1).length) continue;
      Object.assign(ctx, { globalAlpha: 1, fillStyle: "#fff" });
      ctx.fillText(block.batch + 1, left + across / 2, top + down / 2);
    }
  });
  const datasets = [...new Set(blocks.map((block) => block.kind))].map((kind) => ({
    label: PASS_KINDS[kind].label,
    backgroundColor: PASS_KINDS[kind].fill,
    pointStyle: "rect",
    data: [],
  }));
  const y = {
    min: -0.5,
    max: stages - 0.5,
    reverse: true,
    grid: { display: false },
    afterBuildTicks: (scale) => (scale.ticks = pipeline.stages.map((_, value) => ({ value }))),
    ticks: { callback: (stage) => `Stage ${stage}` },
  };
  const x = axis("Seconds into the step", { min, max });
  const config = scatterPlot({ datasets, x, y, plugins: [paint, limitLines([{ at: pipeline.seconds }])] });
  config.options.events = []; // the legend is only a key
  return { ...config, height: Math.min(130 + 30 * stages, 760) };
}

function timelineCaption(pipeline, run) {
  const [chunks, end] = [pipeline.stages[0].chunks.length, run.end + pipeline.closing];
  const schedule = SCHEDULES[pipeline.schedule];
  const name = `${chunks > 1 && !schedule.isV ? "interleaved " : ""}${schedule.name}`;
  const gap = end / pipeline.seconds - 1;
  return sentences(
    `The ${name} schedule runs ${counted(pipeline.micro_batches, "micro-batch", "micro-batches")} per step.`,
    chunks > 1 && `Each stage has ${chunks} chunks of layers, and later chunks are fainter.`,
    "Numbers are micro-batches, and gaps are the pipeline bubble.",
    "Each stage works for as long as the cost model predicts, communication included.",
    `The dashed line is the model's step time, ${figure(pipeline.seconds)} s.`,
    Math.abs(gap) >= 0.01 &&
      `The timeline ends ${percent(Math.abs(gap))} ${gap > 0 ? "later" : "sooner"}, since it places every pass, ` +
        "while the model takes the bubble from a formula.",
  );
}
