// Says in words why one layout is faster than another.

// For each part of the time, the knobs that bear on it, and how.
const CAUSES = {
  "matrix products": [["tp", "mbs", "pp", "vp", "ep", "etp"], "Larger matrices run more efficiently, and even stages share the work better."],
  attention: [["tp", "cp", "mbs"], ""],
  "memory-bound operations": [["tp", "mbs", "cuda_graphs"], ""],
  recomputation: [["act_ckpt_layers", "recompute", "vp"], "Whatever is checkpointed runs its forward pass twice."],
  "kernel launches": [["mbs", "tp", "cuda_graphs"], "A device waits for the host when its kernels are short."],
  "TP communication": [["tp", "tp_overlap"], "TP ranks exchange activations in every layer."],
  "CP communication": [["cp"], "CP ranks exchange keys and values in every attention layer."],
  "EP communication": [["ep", "etp", "dispatcher", "ep_overlap"], "Tokens travel to their experts and back in every expert layer."],
  "PP communication": [["pp", "vp", "mbs"], "Every micro-batch is sent on after each chunk of layers."],
  "DP communication": [["dp", "cp", "tp", "pp", "zero_stage", "zero_group", "dp_overlap"], "Replicas exchange the gradients of all that each device holds."],
  "pipeline bubble": [["pp", "vp", "mbs", "dp", "schedule"], "Stages idle while the pipeline fills and drains, and for less time with fewer stages, more chunks or more micro-batches."],
  optimizer: [["zero_stage", "zero_group", "offload", "tp", "pp"], ""],
  "until the first token": [["tp", "pp", "replicas", "batched_tokens", "mbs"], "A prompt waits for its turn and is then computed."],
  "further tokens": [["tp", "pp", "dp", "ep", "replicas", "mbs"], "Each token reads the weights and the KV cache."],
};
const MOST_CAUSES = 3;

/** Returns a verdict, a list of causes, and remarks. A measured time is never set against a predicted one. */
function explain(search, a, b) {
  if (a === b) return { verdict: "A and B are the same layout. Choose another in the table or the plot." };
  if (!a.time || !b.time) return { verdict: `${a.time ? "B" : "A"} does not fit, so it has no time to compare.` };
  const isAlike = a.timeSource === b.timeSource && (a.isMeasured || !a.interval === !b.interval);
  const timeOf = (layout) => (isAlike ? layout.time : layout.model_time);
  const [fast, slow] = timeOf(a) <= timeOf(b) ? [a, b] : [b, a];
  const letter = (layout) => (layout === a ? "A" : "B");
  const [wereMeasured, saved] = [a.isMeasured && b.isMeasured, 1 - timeOf(fast) / timeOf(slow)];
  const [verb, noun] = [wereMeasured ? "measured" : "predicted", search.data.timing.noun];
  const times = `${search.duration(timeOf(fast))} against ${search.duration(timeOf(slow))}`;
  const verdict =
    saved < 0.0005
      ? `A and B have the same ${verb} time per ${noun}.`
      : `${letter(fast)} ${wereMeasured ? "was measured" : "is predicted"} to take ${percent(saved)} less time ` +
        `per ${noun} than ${letter(slow)}: ${times}.`;

  const modelSaving = slow.model_time - fast.model_time;
  const overlaps = isAlike && fast.interval && slow.interval && fast.interval[1] >= slow.interval[0];
  const busier = a.speed >= b.speed ? a : b;
  const gpus = search.data.figures.indexOf("GPUs");
  const remarks = [
    !isAlike && "Their times rest on different evidence, so this compares the cost model's predictions for both.",
    overlaps && `Their intervals overlap, so ${wereMeasured ? "this may be noise" : "only trials can settle the order"}.`,
    saved >= 0.0005 && modelSaving <= 0 && `The cost model does not expect ${letter(fast)} to be faster, so it cannot say why.`,
    wereMeasured && modelSaving > 0 &&
      `These reasons are predicted, not measured. The cost model expects a difference of ${search.duration(modelSaving)}.`,
    !search.data.is_training && isAlike && Math.abs(a.speed / b.speed - 1) > 0.001 &&
      `${letter(busier)} has the higher ${verb} throughput per GPU.`,
    a.figures[gpus] !== b.figures[gpus] && `A uses ${counted(a.figures[gpus], "GPU")}, and B uses ${b.figures[gpus]}.`,
    memoryRemark(a, b),
    ...[a, b].map((one) => one.reason && `${letter(one)} is not ranked (${statusOf(one)}).`),
  ];
  const causes = saved >= 0.0005 && modelSaving > 0 ? causesOf(search, fast, slow, letter(fast)) : [];
  return { verdict, causes, remarks: sentences(...remarks) };
}

function memoryRemark(a, b) {
  const isAlike = a.memorySource === b.memorySource;
  const [own, other] = [a, b].map((layout) => (isAlike ? layout.gib : layout.model_gib));
  const verb = isAlike && a.memorySource === "measured" ? "used" : "is predicted to need";
  const remark = `${own < other ? "A" : "B"} ${verb} ${figure(Math.abs(own - other))} GiB less memory.`;
  return Math.abs(own / other - 1) > 0.01 && remark;
}

/** The parts of the time in which the faster layout gains most, the one in which it loses most, and the rest. */
function causesOf(search, fast, slow, letter) {
  const [ours, theirs] = [fast.timeParts(), slow.timeParts()];
  const parts = search.data.time_parts.map((name, at) => ({ name, gain: theirs[at] - ours[at] }));
  parts.sort((one, other) => other.gain - one.gain);
  const notable = parts.filter(({ gain }) => Math.abs(gain) > 0.1 * parts[0].gain);
  const gains = notable.filter(({ gain }) => gain > 0).slice(0, MOST_CAUSES);
  const named = [...gains, ...notable.filter(({ gain }) => gain < 0).slice(-1)];
  const change = (gain) => `${letter} ${gain > 0 ? "saves" : "loses"} ${search.duration(Math.abs(gain))}`;
  const causes = named.map(({ name, gain }) => {
    const [knobs, how] = CAUSES[name] ?? [[], ""];
    const changes = changesTo(knobs, search, fast, slow);
    const text = `${change(gain)}${changes.length ? `, with ${listed(changes)}` : ""}.`;
    const isAboutThisWork = search.data.is_training || search.data.has_traffic;
    return { name: capitalised(name), text: sentences(text, isAboutThisWork && how) };
  });
  const rest = sum(parts.filter((part) => !named.includes(part)).map((part) => part.gain));
  const isNotable = Math.abs(rest) > 0.1 * parts[0].gain;
  return isNotable ? [...causes, { name: "Everything else", text: `${change(rest)} in all.` }] : causes;
}

/** Phrases such as "TP 4 rather than 8", for those of these knobs in which two layouts differ. */
function changesTo(knobs, search, layout, other) {
  return search.data.knobs.flatMap((knob, at) => {
    const [own, theirs] = [layout.knobs[at], other.knobs[at]];
    if (!knobs.includes(knob.name) || own === theirs) return [];
    if (knob.words?.[own] === "on" || knob.words?.[own] === "off") return [knob.phrases[own]];
    const areNumbered = [own, theirs].every((value) => knob.phrases[value].endsWith(` ${value}`));
    return [`${knob.phrases[own]} rather than ${areNumbered ? theirs : knob.phrases[theirs]}`];
  });
}
