// The order in which each stage of a pipeline runs its passes, and the times that follow from it.
//
// A pass is written as its kind and the number of its chunk on that stage. F is a forward pass and B a whole backward
// pass. The schedules that split B have I for the gradients of inputs, and W for those of weights.

const repeat = (count, passes) => Array.from({ length: Math.max(count, 0) }, () => passes).flat();

/** 1F1B: some forward passes, and then one of each in turn. With several chunks it is interleaved. */
function oneForwardOneBackward({ stage, stages, chunks, batches }, isSplit = false) {
  const even = batches / Math.max(1, Math.floor(batches / stages));
  const round = Number.isInteger(even) ? even : stages;
  const turns = [];
  for (let first = 0; first < batches; first += round) {
    for (let chunk = 0; chunk < chunks; chunk++) turns.push(...repeat(Math.min(round, batches - first), [chunk]));
  }
  const ahead = (chunks - 1) * round + (chunks > 1 && !isSplit ? 2 : 1) * (stages - 1 - stage);
  const backward = (kind, turn) => `${kind}${chunks - 1 - turn}`;
  const order = turns.slice(0, ahead).map((turn) => `F${turn}`);
  turns.forEach((turn, at) => {
    if (at + ahead < turns.length) order.push(`F${turns[at + ahead]}`);
    order.push(backward(isSplit ? "I" : "B", turn));
    if (isSplit && at >= stage) order.push(backward("W", turns[at - stage]));
  });
  const putOff = isSplit ? turns.slice(Math.max(turns.length - stage, 0)) : [];
  return [...order, ...putOff.map((turn) => backward("W", turn))];
}

/** With too few micro-batches to fill it, the passes of those that are missing are dropped later. */
function zeroBubbleV({ stage, stages, batches }) {
  const [later, filled] = [stages - stage, Math.max(batches, 2 * stages - 1)];
  const steady = ["I0", "W0", "F1", "I1", "W1"];
  return [
    repeat(2 * later - 1, ["F0"]),
    repeat(stage, ["F1", "F0"]),
    repeat(later, ["F1", "I1", "W1"]),
    repeat(filled - (2 * later - 1 + stage), ["F0", ...steady]),
    repeat(later - 1, steady),
    repeat(stage, ["I0", "I1"]),
    repeat(later, ["I0", "W0"]),
    repeat(stage, ["W1"]),
    repeat(stage, ["W0"]),
  ].flat();
}

function dualPipeV({ stage, stages, batches }) {
  const later = stages - 1 - stage;
  // The second half of the passes that drain it put off their weights' gradients.
  const draining = repeat(stage + 1, [1, 0]).map((chunk, at) => `${at > stage ? "I" : "B"}${chunk}`);
  const split = [...draining.filter((pass) => pass[0] === "I"), ...repeat(later, ["I0"])];
  const weights = split.map((pass) => pass.replace("I", "W"));
  return [
    repeat(2 * later, ["F0"]),
    repeat(stage + 1, ["F0", "F1"]),
    repeat(later, ["I1", "W1", "F1"]),
    repeat(batches - 2 * stages + stage + 1, ["F0", "B1", "F1", "B0"]),
    repeat(later, ["B1", "F1", "B0"]),
    draining,
    weights.slice(0, later).flatMap((pass) => [pass, "I0"]),
    weights.slice(later),
  ].flat();
}

const SCHEDULES = {
  "1f1b": { name: "1F1B", order: oneForwardOneBackward },
  zero_bubble: { name: "zero-bubble", order: (shape) => oneForwardOneBackward(shape, true) },
  zbv: { name: "ZBV", order: zeroBubbleV, isV: true },
  dualpipev: { name: "DualPipeV", order: dualPipeV, isV: true },
};

/** Each stage's passes in order, each with its micro-batch, its seconds, and its chunk's place in the model. */
function passesOf(pipeline) {
  const [schedule, stages, batches] = [SCHEDULES[pipeline.schedule], pipeline.stages.length, pipeline.micro_batches];
  return pipeline.stages.map(({ chunks, passes: [F, I, W] }, stage) => {
    const [seconds, done] = [{ F, I, W, B: I + W }, {}];
    const passes = schedule.order({ stage, stages, chunks: chunks.length, batches }).map((pass) => {
      const [kind, chunk] = [pass[0], Number(pass.slice(1))];
      const counters = kind === "B" ? [`I${chunk}`, `W${chunk}`] : [pass];
      const batch = done[counters[0]] ?? 0;
      for (const counter of counters) done[counter] = (done[counter] ?? 0) + 1;
      const place = schedule.isV && chunk ? 2 * stages - 1 - stage : chunk * stages + stage;
      return { kind, stage, chunk, place, batch, seconds: seconds[kind] * chunks[chunk] };
    });
    return passes.filter((pass) => pass.batch < batches);
  });
}

/** Starts each pass once its stage is free and its input has come. Returns null if the order can never finish. */
function simulate(pipeline) {
  const queues = passesOf(pipeline).map((passes) => ({ passes, next: 0, clock: 0 }));
  const places = pipeline.stages.length * pipeline.stages[0].chunks.length;
  const ends = new Map();
  const key = (kind, place, batch) => (batch * places + place) * 2 + (kind === "F");
  const readyAt = ({ kind, place, batch }) => {
    const source = place + (kind === "F" ? -1 : 1);
    return kind === "W" || source < 0 || source === places ? 0 : ends.get(key(kind, source, batch));
  };
  for (let hasMoved = true; hasMoved; ) {
    hasMoved = false;
    for (const queue of queues) {
      for (let pass; (pass = queue.passes[queue.next]) && readyAt(pass) !== undefined; queue.next++) {
        pass.start = Math.max(queue.clock, readyAt(pass));
        queue.clock = pass.end = pass.start + pass.seconds;
        if (pass.kind !== "W") ends.set(key(pass.kind, pass.place, pass.batch), pass.end);
        hasMoved = true;
      }
    }
  }
  if (queues.some((queue) => queue.next < queue.passes.length)) return null;
  return { passes: queues.flatMap((queue) => queue.passes), end: Math.max(...queues.map((queue) => queue.clock)) };
}
