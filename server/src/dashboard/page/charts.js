// A job's accumulators: curves for numbers, bars for vectors and a grid for matrices.

import { hint, html, percent, svg } from "./dom.js";
import * as format from "./format.js";

const COLOURS = 5;
/** Positive values that span a greater ratio get a logarithmic axis. */
const WIDEST_LINEAR = 50;
const MOST_DOTS = 30;
/** An axis spans at least this share of its values' size, which keeps its labels short. */
const NARROWEST = 1e-4;
/** Values beyond this lie on an axis's end, so that the arithmetic here stays finite. */
const LARGEST = 1e150;

const clamp = (value, low, high) => Math.min(high, Math.max(low, value));

function roundStep(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= rough * (1 - 1e-9));
}

function axis(ticks, label, warp = (value) => value) {
  const [low, high] = [warp(ticks[0]), warp(ticks.at(-1))];
  return { ticks, label, place: (value) => clamp((warp(value) - low) / (high - low), 0, 1) };
}

function extent(values) {
  const ends = values.length ? [Math.min(...values), Math.max(...values)] : [0, 1];
  return ends.map((end) => (Math.abs(end) < 1 / LARGEST ? 0 : clamp(end, -LARGEST, LARGEST)));
}

function linearAxis(low, high) {
  const margin = high - low > NARROWEST * Math.abs(high) ? 0 : NARROWEST * Math.abs(high) || 1;
  const step = roundStep((high - low + 2 * margin) / 4);
  const [first, last] = [Math.floor((low - margin) / step), Math.ceil((high + margin) / step)];
  const ticks = Array.from({ length: last - first + 1 }, (_, nth) => (first + nth) * step);
  return axis(ticks, (value) => format.tick(value, step));
}

function valueAxis(values) {
  const [low, high] = extent(values);
  if (!(low > 0 && high / low > WIDEST_LINEAR)) return linearAxis(low, high);
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const stride = Math.ceil((last - first) / 5);
  const ticks = Array.from({ length: Math.ceil((last - first) / stride) + 1 }, (_, nth) => 10 ** (first + nth * stride));
  return { ...axis(ticks, (value) => format.tick(value, value), Math.log10), isLogarithmic: true };
}

/** Leaves room for the curves to grow, until the job's end is in sight. */
function passAxis(reached, passes) {
  const step = roundStep(Math.min(passes, Math.max(1.1 * reached, 0.001)) / 5);
  const end = Math.min(passes, step * (Math.floor(reached / step) + 1));
  const ticks = Array.from({ length: Math.floor(end / step + 1e-9) + 1 }, (_, nth) => nth * step);
  const label = (value) => (passes > 1 ? format.tick(value, step) : `${format.tick(100 * value, 100 * step)}%`);
  return { ticks, label, end, place: (value) => value / end };
}

/** Paths take no percentages, so they lie in a unit square that is stretched over the plot. */
const stretched = (...paths) => svg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" }, paths);

/** A value that is not finite leaves a gap. */
function line(points, x, y, style) {
  const steps = points.map(([at, value], index) => {
    if (value === null) return "";
    const pen = index === 0 || points[index - 1][1] === null ? "M" : "L";
    return `${pen}${x.place(at).toFixed(4)} ${(1 - y.place(value)).toFixed(4)}`;
  });
  return svg("path", { class: `line ${style}`, d: steps.join("") });
}

function dot([at, value], x, y, r) {
  return value !== null && svg("circle", { cx: percent(x.place(at)), cy: percent(1 - y.place(value)), r });
}

function rules(y) {
  const style = y.ticks.some((value) => y.label(value).length > 7) ? "left long" : "left";
  return y.ticks.map((value) => {
    const height = percent(1 - y.place(value));
    return [
      svg("line", { class: "rule", x2: "100%", y1: height, y2: height }),
      svg("text", { class: style, x: -8, y: height }, y.label(value)),
    ];
  });
}

const below = (fraction, label) => svg("text", { class: "below", x: percent(fraction), y: "100%", dy: 17 }, label);

function figure(name, note, legend, body) {
  const title = html("div", { class: "title" }, html("h2", {}, name), html("span", {}, note));
  return html("figure", { class: "card" }, html("figcaption", {}, title, html("div", { class: "legend" }, legend)), body);
}

const key = (series, value) =>
  html("span", { class: series.colour }, html("i"), html("bdi", {}, series.phase), value != null && html("b", {}, value));

const plot = (name, attributes, ...parts) =>
  html("div", { class: "plot" }, svg("svg", { role: "img", "aria-label": name, ...attributes }, parts));

const nearest = (points, at) =>
  points.reduce((best, point) => (best && Math.abs(best[0] - at) < Math.abs(point[0] - at) ? best : point), undefined);

const pointsOf = (series) => [...series.within, ...series.passes].sort(([a], [b]) => a - b);

/** The steep start of the first pass would flatten all that follows it. */
const settled = (series) => (series.passes.length < 2 ? series : { ...series, within: series.within.filter(([at]) => at > 1) });

function curves(name, group, epochs, pointer) {
  const all = group.flatMap(pointsOf);
  const passes = group[0].repeats ? epochs : 1;
  const x = passAxis(Math.max(0, ...all.map(([at]) => at)), passes);
  const y = valueAxis(all.map(([, value]) => value).filter((value) => value !== null));
  const pointed = pointer?.chart === name ? nearest(all, pointer.fraction * x.end)?.[0] : undefined;
  const newest = (series) => (series.passes.length > 1 ? series.passes : pointsOf(series)).at(-1);
  const marked = (series) => (pointed === undefined ? newest(series) : nearest(pointsOf(series), pointed));

  const drawn = group.map((series) =>
    svg(
      "g",
      { class: series.colour, "data-series": `${series.phase}.${series.name}` },
      stretched(line(series.within, x, y, series.passes.length > 1 ? "faint" : ""), line(series.passes, x, y, "passes")),
      series.passes.length <= MOST_DOTS && series.passes.map((point) => dot(point, x, y, 2.5)),
      marked(series) && dot(marked(series), x, y, 4),
    ),
  );
  const across = pointed !== undefined && percent(x.place(pointed));
  const unit = passes > 1 ? "by epoch" : "through the pass";
  const where = passes > 1 ? `at epoch ${Number(pointed?.toFixed(2))}` : `at ${format.share(pointed)}`;
  return figure(
    name,
    across ? where : unit + (y.isLogarithmic ? ", log scale" : ""),
    group.map((series) => key(series, marked(series) && format.number(marked(series)[1]))),
    plot(
      name,
      { "data-chart": name },
      rules(y),
      x.ticks.map((at) => below(x.place(at), x.label(at))),
      across && svg("line", { class: "cursor", x1: across, x2: across, y2: "100%" }),
      drawn,
    ),
  );
}

const tip = (index, value) => svg("title", {}, `[${index}] ${format.number(value)}`);

function bars(name, { elements, colour }) {
  const y = linearAxis(...extent([0, ...elements]));
  const [width, step] = [1 / elements.length, Math.max(1, roundStep(elements.length / 10))];
  const bar = (value, index) => {
    const [top, bottom] = [Math.max(value, 0), Math.min(value, 0)].map(y.place);
    const [x, height] = [percent((index + 0.1) * width), percent(top - bottom)];
    return svg("rect", { x, y: percent(1 - top), width: percent(0.8 * width), height }, tip(index, value));
  };
  const labels = elements.map((_, index) => index % step === 0 && below((index + 0.5) * width, index));
  return plot(name, {}, rules(y), labels, svg("g", { class: colour }, elements.map(bar)));
}

function grid(name, { elements, shape: [rows, columns], colour }) {
  const largest = Math.max(...elements.map(Math.abs)) || 1;
  const [width, height] = [percent(0.94 / columns), percent(0.9 / rows)];
  const cell = (value, index) => {
    const [row, column] = [Math.floor(index / columns), index % columns];
    const opacity = (0.05 + 0.95 * Math.sqrt(Math.abs(value) / largest)).toFixed(3);
    const place = { x: percent(column / columns), y: percent(row / rows), width, height };
    return svg("rect", { ...place, opacity, class: value < 0 ? "negative" : null }, tip(`${row}, ${column}`, value));
  };
  const labelled = (length) => Array.from({ length }, (_, index) => index).filter((index) => index % Math.ceil(length / 10) === 0);
  return plot(
    name,
    {},
    labelled(rows).map((row) => svg("text", { class: "left", x: -8, y: percent((row + 0.45) / rows) }, row)),
    labelled(columns).map((column) => below((column + 0.47) / columns, column)),
    svg("g", { class: colour }, elements.map(cell)),
  );
}

const shapeOf = (series) => `[${series.shape.join(", ")}]`;

const drawingOf = (series) => series.elements.length > 1 && [null, bars, grid][series.shape.length];

const picture = (series) => figure(series.name, shapeOf(series), key(series), drawingOf(series)(series.name, series));

/** For what has no value yet, only one, or one that cannot be drawn. */
function plain(series) {
  const value = series.shape === null ? "–" : series.elements.length === 1 ? format.number(series.elements[0]) : shapeOf(series);
  return html("div", {}, html("dt", {}, `${series.phase}.${series.name}`), html("dd", {}, value));
}

/** Numbers of one name share a chart, so that a training and a test loss can be compared. */
export function charts({ accumulators, accumulator_count, epochs }, pointer) {
  const phases = [...new Set(accumulators.map((series) => series.phase))];
  const all = accumulators.map((series) => ({ ...series, colour: `colour-${phases.indexOf(series.phase) % COLOURS}` }));
  const isCurve = (series) => pointsOf(series).length > (series.repeats && epochs > 1 ? 0 : 1);
  const groups = Map.groupBy(all.filter(isCurve).map(settled), (series) => (series.repeats ? series.name : `${series.phase}.${series.name}`));
  const others = all.filter((series) => !isCurve(series) && !drawingOf(series));
  const figures = [...[...groups].map(([name, group]) => curves(name, group, epochs, pointer)), ...all.filter(drawingOf).map(picture)];
  return html(
    "div",
    { id: "accumulators", class: "stack" },
    figures.length > 0 && html("div", { id: "charts" }, figures),
    others.length > 0 && html("dl", { class: "card" }, others.map(plain)),
    accumulator_count > all.length && hint(`${format.count(accumulator_count - all.length)} more are not shown.`),
    accumulator_count === 0 && hint("Give a phase ", html("code", {}, "accumulate"), " to see curves here."),
  );
}

export function sparkline(values, slots) {
  const [x, y] = [axis([values.length - slots, values.length - 1]), axis([0, Math.max(1, ...values)])];
  const points = values.map((value, index) => [index, value]);
  return svg("svg", { class: "sparkline busy", "aria-hidden": "true" }, svg("line", { class: "rule", x2: "100%", y1: "100%", y2: "100%" }), stretched(line(points, x, y, "")));
}
