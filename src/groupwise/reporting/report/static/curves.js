// The charts. Each is drawn when it first comes into view, since a run has some fifty metrics.
"use strict";

const KEY_METRICS = {
  nll: "Negative log-likelihood",
  frac_reward_zero_std: "Tied groups",
  "completions/mean_length": "Completion length",
  "completions/clipped_ratio": "Cut off",
  "episodes/mean_turns": "Turns",
  "tools/failure_frequency": "Failed tool calls",
  entropy: "Entropy",
  kl: "KL to the reference",
  pg_clipfrac: "Clipped tokens",
  grad_norm: "Gradient norm",
  weight_change: "Weight change",
};
const SHARES = new Set(["frac_reward_zero_std", "completions/clipped_ratio", "tools/failure_frequency", "pg_clipfrac"]);
const OF_ONE_REWARD = /^rewards\/(.*)\/mean$/s;
const END_OF_AN_INTERVAL = /^eval\/(reward|.*@\d+)\/(low|high)$/;

class Curves {
  constructor(runs, onPoint) {
    Object.assign(this, { runs, onPoint, hidden: new Set(), plots: new Map(), inView: new Set(), fresh: new Set() });
    this.observer = new IntersectionObserver((entries) => {
      for (const { target, isIntersecting } of entries) this.inView[isIntersecting ? "add" : "delete"](target);
      this.drawStale();
    });

    const metrics = [...new Set(runs.flatMap((run) => Object.keys(run.curves.values)))].sort();
    const key = this.keyMetrics(metrics);
    const others = metrics.filter((metric) => !key.has(metric) && !END_OF_AN_INTERVAL.test(metric));
    byId("key-charts").append(...[...key].map(([metric, title]) => this.panel(metric, title)));
    byId("other-charts").append(...others.map((metric) => this.panel(metric, metric)));
    byId("more").firstChild.textContent = counted(others.length, "more metric");
    byId("curves").hidden = !metrics.length;

    const stride = Math.max(...runs.map((run) => run.curves.stride));
    if (stride > 1) byId("curves-hint").append(` A point is the mean of up to ${whole(stride)} steps.`);
    byId("smooth").checked = runs.some((run) => run.curves.axes.step.length > 100);
    for (const source of [byId("smooth"), byId("axis"), matchMedia("(prefers-color-scheme: dark)")]) {
      source.addEventListener("change", () => this.redraw());
    }
  }

  /** Titles by metric. One that is 0 throughout is no news, unless a finding points to it. */
  keyMetrics(metrics) {
    const ofRewards = metrics.filter((metric) => OF_ONE_REWARD.test(metric));
    const lively = (metric) => this.runs.some((run) => measured(run, metric).some(Boolean));
    const key = [
      ...[
        ["reward", "Reward"],
        ["eval/reward", "Held-out reward"],
      ].filter(([metric]) => metrics.includes(metric)),
      ...(ofRewards.length > 1 ? ofRewards : []).map((metric) => [metric, metric.replace(OF_ONE_REWARD, "Reward: $1")]),
      ...Object.entries(KEY_METRICS).filter(([metric]) => lively(metric)),
    ];
    const blamed = this.runs.flatMap((run) =>
      run.findings.map(({ metric }) => [metric, KEY_METRICS[metric] ?? metric]),
    );
    return new Map([...key, ...blamed.filter(([metric]) => !new Map(key).has(metric))]);
  }

  panel(metric, title) {
    const plot = make("div.plot");
    plot.dataset.metric = metric;
    this.plots.set(metric, plot);
    this.observer.observe(plot);
    const caption = Object.assign(make("figcaption", shown(title)), { title: metric });
    if (metric === "reward" && this.runs.some((run) => measured(run, "eval/reward").length)) {
      caption.append(make("span.hint", " ◆ held out"));
    }
    return make(metric === "reward" ? "figure.panel.large" : "figure.panel", caption, plot);
  }

  toggle(run, drawn) {
    this.hidden[drawn ? "delete" : "add"](run);
    this.redraw();
  }

  reveal(metric) {
    this.plots.get(metric).scrollIntoView({ block: "center" });
  }

  redraw() {
    this.fresh.clear();
    this.drawStale();
  }

  drawStale() {
    for (const plot of this.inView) if (!this.fresh.has(plot)) this.draw(plot);
  }

  draw(plot) {
    const { metric } = plot.dataset;
    const runs = this.runs.filter((run) => !this.hidden.has(run));
    const axis = horizontalAxis(runs);
    const traces = runs.flatMap((run) => [
      ...tracesOf(run, metric, axis),
      ...(metric === "reward" ? tracesOf(run, "eval/reward", axis) : []).map((trace) => ({ ...trace, error_y: null })),
    ]);
    const shapes = runs.flatMap((run) =>
      run.findings.filter((each) => each.metric === metric).map((each) => markOf(run, each, axis)),
    );
    const isNew = !plot.data;
    this.fresh.add(plot);
    Plotly.react(
      plot,
      traces,
      { ...layoutOf(metric, axis), shapes },
      { displayModeBar: false, responsive: true, showTips: false },
    );
    if (!isNew) return;
    plot.on("plotly_click", (click) => this.clicked(plot, click));
    plot.on("plotly_doubleclick", () => clearTimeout(this.waiting));
  }

  /** All runs' points at that place come with a click, and the nearest is meant. A double click only zooms out. */
  clicked(plot, { points, event }) {
    const height = event.clientY - plot.getBoundingClientRect().top;
    const distance = ({ y, yaxis }) => Math.abs(yaxis._offset + yaxis.l2p(y) - height);
    const [point] = points.toSorted((a, b) => distance(a) - distance(b));
    clearTimeout(this.waiting);
    if (event.detail > 1) return;
    this.waiting = setTimeout(() => this.onPoint(this.runs[point.data.meta], point.customdata), 350);
  }
}

function horizontalAxis(runs) {
  const name = byId("axis").value;
  const longest = Math.max(0, ...runs.map((run) => run.curves.axes[name].at(-1) ?? 0));
  const [unit, suffix] = name === "seconds" ? unitOfTime(longest) : [1, ""];
  return { name, longest, suffix: suffix && ` ${suffix}`, at: (run, point) => run.curves.axes[name][point] / unit };
}

function tracesOf(run, metric, axis) {
  const values = run.curves.values[metric] ?? [];
  const points = [...values.keys()].filter((point) => values[point] !== null);
  if (!points.length) return [];
  const isHeldOut = metric.startsWith("eval/");
  const y = points.map((point) => values[point]);
  const color = colourOf(run);
  const name = run.name.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`); // plotly reads some HTML
  const trace = {
    x: points.map((point) => axis.at(run, point)),
    y,
    meta: run.number,
    customdata: points.map((point) => run.curves.axes.step[point]),
    mode: isHeldOut || y.length < 3 ? "lines+markers" : "lines",
    line: { color, width: isHeldOut ? 1 : 2, dash: isHeldOut ? "dot" : "solid" },
    marker: { color, size: 8, symbol: isHeldOut ? "diamond" : "circle" },
    hovertemplate: `${name}${isHeldOut ? ", held out" : ""}: <b>%{y:${SHARES.has(metric) ? ".1%" : ".4~g"}}</b><extra></extra>`,
  };
  const [low, high] = ["low", "high"].map((end) => run.curves.values[`${metric}/${end}`]);
  if (isHeldOut && low && high) {
    const distances = (ends) => points.map((point) => Math.abs((ends[point] ?? values[point]) - values[point]));
    trace.error_y = { array: distances(high), arrayminus: distances(low), color, thickness: 1, width: 0 };
  }
  if (isHeldOut || !byId("smooth").checked) return [trace];
  return [
    { ...trace, opacity: 0.2, line: { color, width: 1 }, hoverinfo: "skip", hovertemplate: null },
    { ...trace, y: smoothed(y) },
  ];
}

/** Centred, so that a change shows at the step where it happened. */
function smoothed(values) {
  const reach = Math.ceil(values.length / 60);
  return values.map((_, point) => meanOf(values.slice(Math.max(point - reach, 0), point + reach + 1)));
}

function markOf(run, finding, axis) {
  const x = axis.at(
    run,
    run.curves.axes.step.findIndex((step) => step >= finding.step),
  );
  return {
    type: "line",
    x0: x,
    x1: x,
    y0: 0,
    y1: 1,
    yref: "paper",
    line: { color: colourOf(run), width: 1.5, dash: "dot" },
  };
}

function layoutOf(metric, axis) {
  const style = getComputedStyle(document.body);
  const [ink, soft, line, panel] = ["ink", "soft", "line", "panel"].map((name) => style.getPropertyValue(`--${name}`));
  const common = { gridcolor: line, zeroline: false, automargin: true, ticklabelstandoff: 4 };
  const fewSteps = axis.name === "step" && axis.longest < 6;
  return {
    margin: { l: 40, r: 12, t: 6, b: 22 },
    font: { family: style.fontFamily, size: 11, color: soft },
    paper_bgcolor: panel,
    plot_bgcolor: panel,
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: panel, bordercolor: line, font: { color: ink } },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must still scroll the page
    uirevision: axis.name,
    xaxis: {
      ...common,
      showgrid: false,
      ticksuffix: axis.suffix,
      spikethickness: 1,
      spikecolor: soft,
      ...(fewSteps && { dtick: 1 }),
    },
    yaxis: {
      ...common,
      exponentformat: "e",
      minexponent: 3,
      ...(SHARES.has(metric) && { tickformat: "~%", rangemode: "tozero" }),
    },
  };
}
