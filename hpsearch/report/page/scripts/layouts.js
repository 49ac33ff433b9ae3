// A search's layouts, and which of them the reader has filtered and chosen.

const GROUPS = {
  winner: { label: "Row 1", colour: "green", radius: 7, shape: "rectRot" },
  own: { label: "Your layout", colour: "ink", radius: 6, shape: "rect" },
  ranked: { label: "Ranked", colour: "blue", radius: 4.5 },
  unranked: { label: "Not ranked", colour: "amber", radius: 4.5, shape: "triangle" },
  failed: { label: "Failed its trial", colour: "red", radius: 6, shape: "crossRot" },
  fits: { label: "Expected to fit", colour: "grey", radius: 2 },
  large: { label: "Too large", colour: "pink", radius: 2 },
};

class Search {
  #listeners = { choice: [], filter: [] };

  constructor(data) {
    this.data = data;
    this.layouts = data.rows.map((row, place) => this.#layoutOf(row, place));
    this.byName = new Map(this.layouts.toReversed().map((layout) => [layout.name, layout]));
    this.shown = this.layouts;
    this.chosen = this.layouts[0];
    this.timeHeading = `${data.timing.unit}/${data.timing.noun}`;
  }

  /** Calls the listener now, and again after each "choice" or "filter". */
  on(event, listener) {
    this.#listeners[event].push(listener);
    listener();
  }

  choose(layout) {
    this.chosen = layout;
    for (const listener of this.#listeners.choice) listener();
  }

  filter(test) {
    this.shown = this.layouts.filter(test);
    for (const listener of this.#listeners.filter) listener();
  }

  duration(time) {
    return `${figure(time)} ${this.data.timing.unit}`;
  }

  /** One of a layout's further figures, such as its MFU. A count or a yes is no estimate, so it is never marked. */
  figureOf(layout, at) {
    const [value, heading] = [layout.figures[at], this.data.figures[at]];
    if (value == null) return "";
    if (typeof value === "boolean") return value ? "yes" : "no";
    if (heading === "GPUs") return whole(value);
    return sourced(heading.includes("MFU") ? percent(value) : figure(value), layout.timeSource);
  }

  #layoutOf(values, place) {
    const row = Object.fromEntries(this.data.fields.map((field, at) => [field, values[at]]));
    const result = row.result ?? {};
    const parts = (shares, total) => shares.map((share) => (share * total) / sum(shares));
    const settings = this.data.knobs.flatMap((knob, at) =>
      knob.words && row.knobs[at] !== knob.off ? [knob.phrases[row.knobs[at]]] : [],
    );
    return {
      ...row,
      ...result,
      place,
      time: result.time || row.model_time || null,
      gib: result.gib || row.model_gib,
      timeSource: result.time_source ?? "predicted",
      memorySource: result.memory_source ?? "predicted",
      isMeasured: result.time_source === "measured",
      speed: row.figures[this.data.speed.figure],
      settings: [...settings, ...(result.extras ?? []), ...(result.is_own ? ["your own layout"] : [])],
      series: result.is_own && row.group === "ranked" ? "own" : row.group,
      timeParts: () => parts(row.time_shares, row.model_time),
      memoryParts: () => parts(row.memory_shares, row.model_gib),
      pipeline: this.data.pipelines[place],
    };
  }
}

const rankText = (layout) => (layout.rank ? `${layout.is_tied && layout.rank > 1 ? "=" : ""}${layout.rank}` : "");
const perStep = (search, time) => `${search.duration(time)} per ${search.data.timing.noun}`;
const titleOf = (layout) => (layout.rank ? `Row ${layout.rank}: ${layout.name}` : layout.name);
const intervalLevel = (layout) => (layout.isMeasured ? "95%" : "80%");
const intervalText = (layout) => layout.interval?.map(figure).join(" to ") ?? "";

function statusOf(layout) {
  if (layout.group === "failed") return `failed: ${layout.status}`;
  if (layout.status && layout.status !== "ok") return layout.status;
  return layout.group === "unranked" ? "misses a limit" : GROUPS[layout.series].label.toLowerCase();
}
