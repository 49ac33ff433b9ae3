// The time of each step of a trial, with its warm-up marked.

function showTrials(search, slot) {
  const [{ trials }, select] = [search.data, slot("trial")];
  const statusText = (trial) => (trial.status === "ok" ? "" : ` (${trial.status})`);
  select.append(...trials.map((trial, at) => option(at, `${trial.number}: ${trial.name}${statusText(trial)}`)));
  const plot = plotOn(slot("steps"), () => stepsPlot(search, trials[select.value]));
  const draw = () => {
    slot("steps-caption").textContent = stepsCaption(search, trials[select.value]);
    plot();
  };
  select.addEventListener("input", draw);
  search.on("choice", () => {
    const last = trials.findLastIndex((trial) => trial.name === search.chosen.name);
    if (last >= 0) select.value = last;
    draw();
  });
}

/** Other trials of the same layout are drawn faintly behind it. */
function stepsPlot(search, trial) {
  const { noun } = search.data.timing;
  const seriesOf = (one) => {
    const tint = colour(one === trial ? "blue" : "grey");
    const tip = (x, y) => () => `Trial ${one.number}, ${noun} ${x}: ${search.duration(y)}`;
    return {
      label: `Trial ${one.number}`,
      data: one.points.map(([x, y]) => ({ x, y, tip: tip(x, y) })),
      showLine: !search.data.has_traffic,
      order: Number(one !== trial),
      borderColor: tint,
      backgroundColor: tint,
      borderWidth: 1.5,
      pointRadius: one.points.length > 60 ? 1.5 : 3,
    };
  };
  const runs = search.data.trials.filter((one) => one.name === trial.name);
  const last = Math.max(...runs.map((one) => one.points.at(-1)[0]));
  const first = (trial.warm_up ?? 0) + 0.5;
  const mean = dashedLine("the time that counts", [first, trial.points.at(-1)[0] + 0.5].map((x) => ({ x, y: trial.time })));
  const shade = painter("warm-up", "beforeDatasetsDraw", (ctx, x, _, area) => {
    if (!trial.warm_up) return;
    ctx.fillStyle = `${colour("amber")}2b`;
    ctx.fillRect(area.left, area.top, x(first) - area.left, area.height);
    ctx.fillStyle = colour("amber");
    ctx.fillText("warm-up", area.left + 5, area.bottom - 8);
  });
  const x = axis(capitalised(noun), { min: 0.5, max: last + 0.5 });
  x.ticks.precision = 0;
  const y = axis(`Measured ${search.timeHeading}`, { min: 0, grace: "10%" });
  return { ...scatterPlot({ datasets: [...runs.map(seriesOf), mean], x, y, plugins: [shade] }), height: 300 };
}

function stepsCaption(search, trial) {
  const { noun } = search.data.timing;
  const plural = noun === "batch" ? "batches" : `${noun}s`;
  const hasTimes = trial.points[0][0] <= trial.warm_up;
  return sentences(
    `Trial ${trial.number} took ${perStep(search, trial.time)}.`,
    trial.warm_up && `The shading marks its warm-up of ${counted(trial.warm_up, noun, plural)}, which does not count.`,
    trial.warm_up && !hasTimes && "The times of the warm-up were not stored.",
    trial.warm_up == null && "An earlier release ran it, which did not record where the warm-up ended.",
    search.data.has_traffic && "Only the requests that count are shown, not those that brought the server to a steady load.",
    trial.stride > 1 && `One ${noun} in ${trial.stride} is drawn.`,
    trial.is_extrapolated && "Its times are extrapolated from shortened steps.",
  );
}
