// Charts over time: the timeline, on which ranges are chosen, and the heat maps.

import { byId, empty, html, show, svg, withTip } from "./dom.js";
import { selectorOf } from "./filters.js";
import { clock, count, duration, span } from "./format.js";
import { TYPES } from "./kinds.js";
import { go, linkTo, stacksLink } from "./view.js";

/** @typedef {import("./view.js").Range} Range */

const AXIS_PIXELS = 16;
const TIMELINE_PIXELS = 56;
const HEAT_MAP_PIXELS = 96;
const HEAT_MAP_MARGIN = 54;
const SHORTEST_DRAG_PIXELS = 4;

/** While a range is dragged, the timeline stands still. This draws it afterwards. @type {(() => void) | null} */
let afterDrag = null;

/** A chart with a time axis, and a function that places a stretch of time on it.
 * @param {Range} range @param {number} width @param {number} height @param {number} margin @param {string} label */
function timeChart([from, until], width, height, margin, label) {
  const chart = svg("svg", { width, height: height + AXIS_PIXELS, role: "img", "aria-label": label });
  const ticks = Math.max(1, Math.floor(width / 190));
  for (let tick = 0; tick <= ticks; tick++) {
    const anchor = tick === 0 ? "start" : tick === ticks ? "end" : "middle";
    const place = { x: margin + ((width - margin) * tick) / ticks, y: height + 13, "text-anchor": anchor };
    chart.append(svg("text", place, clock(from + ((until - from) * tick) / ticks)));
  }
  chart.append(svg("line", { x1: margin, x2: width, y1: height + 0.5, y2: height + 0.5 }));
  const x = (/** @type {number} */ time) => margin + (width - margin) * Math.min(1, Math.max(0, (time - from) / (until - from)));
  /** @type {(stretch: Range, gap?: number) => {x: number, width: number}} */
  const across = ([start, end], gap = 0) => ({ x: x(start), width: Math.max(0, x(end) - x(start) - gap) });
  return { chart, across };
}

/**
 * @param {import("./api.js").Timeline} timeline
 * @param {Range} whole what the chart spans
 * @param {Range} chosen
 * @param {import("./view.js").View} view
 * @param {import("./api.js").Incident[]} incidents
 */
export function drawTimeline(timeline, whole, chosen, view, incidents) {
  if (afterDrag) {
    afterDrag = () => drawTimeline(timeline, whole, chosen, view, incidents);
    return;
  }
  const { step, points } = timeline;
  const [area, { title, rate }] = [byId("timeline"), TYPES[view.type]];
  const { chart, across } = timeChart(whole, area.clientWidth, TIMELINE_PIXELS, 0, `${title} over time`);
  const highest = Math.max(...points.map(([, sum]) => sum), 0);
  for (const [end, sum] of points.filter(([, sum]) => sum > 0)) {
    const height = ((TIMELINE_PIXELS - 15) * sum) / highest;
    const bar = svg("rect", { class: "bar", ...across([end - step, end], 1), y: TIMELINE_PIXELS - height, height });
    chart.append(withTip(bar, () => [rate(sum / step), span([end - step, end])]));
  }
  if (highest) chart.append(svg("text", { x: 3, y: 11 }, `peak ${rate(highest / step)}`));
  for (const { from, until, findings: [{ headline, cause }] } of incidents.filter(({ from, until }) => from < whole[1] && until > whole[0])) {
    const { x, width } = across([from, until]);
    chart.append(withTip(svg("rect", { class: "incident", x, width: Math.max(width, 3), y: TIMELINE_PIXELS - 3, height: 6 }), () => [cause, headline, span([from, until])]));
  }
  /** @type {(kind: string, range: Range) => SVGElement} */
  const mark = (kind, range) => svg("rect", { class: kind, ...across(range), y: 0.5, height: TIMELINE_PIXELS });
  if (view.baseline) chart.append(mark("baseline", view.baseline));
  if (view.range) chart.append(mark("chosen", chosen));
  show(area, [chart]);

  area.onpointerdown = (down) => {
    const drawn = area.firstElementChild;
    if (!drawn) return;
    afterDrag = () => {};
    const { left, width } = area.getBoundingClientRect();
    const time = (/** @type {number} */ x) => whole[0] + (whole[1] - whole[0]) * Math.min(1, Math.max(0, (x - left) / width));
    /** @type {(x: number) => Range} */
    const dragged = (x) => [time(Math.min(x, down.clientX)), time(Math.max(x, down.clientX))];
    const markTo = (/** @type {number} */ x) => drawn.appendChild(mark(down.shiftKey ? "baseline" : "chosen", dragged(x)));
    let shown = markTo(down.clientX);
    area.setPointerCapture(down.pointerId);
    area.onpointermove = ({ clientX }) => {
      shown.remove();
      shown = markTo(clientX);
    };
    area.onpointerup = area.onpointercancel = ({ clientX, type }) => {
      area.onpointermove = area.onpointerup = area.onpointercancel = null;
      shown.remove();
      const redraw = afterDrag;
      afterDrag = null;
      redraw?.();
      if (type === "pointercancel" || Math.abs(clientX - down.clientX) < SHORTEST_DRAG_PIXELS) return;
      go(down.shiftKey ? { baseline: dragged(clientX) } : { range: dragged(clientX) });
    };
  };
}

/** @param {string} probe @param {number[][]} cells @param {number[]} slow @param {number} step @param {Range} range @param {number} width */
function heatMap(probe, cells, slow, step, range, width) {
  const { chart, across } = timeChart(range, width, HEAT_MAP_PIXELS, HEAT_MAP_MARGIN, `Latency of ${probe}`);
  const powers = cells.map(([, power]) => power);
  const [lowest, highest] = [Math.min(...powers) - 1, Math.max(...powers) + 1];
  const most = Math.max(...cells.map(([, , calls]) => calls));
  const height = HEAT_MAP_PIXELS / (highest - lowest + 1);
  const top = (/** @type {number} */ power) => (highest - power) * height;
  for (let power = highest - 1; power >= lowest; power -= Math.ceil(18 / height)) {
    const y = top(power);
    chart.append(svg("line", { x1: HEAT_MAP_MARGIN, x2: width, y1: y, y2: y }));
    chart.append(svg("text", { x: HEAT_MAP_MARGIN - 6, y: y + 4, "text-anchor": "end" }, duration(2 ** power)));
  }
  for (const [column, power, calls] of cells) {
    /** @type {Range} */
    const stretch = [range[0] + column * step, range[0] + (column + 1) * step];
    const hasStacks = slow.includes(power);
    const cell = svg("rect", { class: hasStacks ? "cell to-stacks" : "cell", ...across(stretch, 0.5), y: top(power), height: height - 0.5 });
    // A logarithmic scale, or the rare slow calls would not show beside the many quick ones. Past 100% is no colour.
    const heat = Math.min(100, Math.round((100 * Math.log1p(calls)) / Math.log1p(most)) || 0);
    cell.style.fill = `color-mix(in oklab, var(--hot) ${heat}%, var(--cold))`;
    const selector = selectorOf({ probe, duration_le: (2 ** power).toFixed(Math.max(0, -power)) });
    if (hasStacks) cell.onclick = () => (location.hash = stacksLink("slow", stretch, selector));
    const advice = hasStacks ? "Click for their stacks" : "No stacks: only calls over the probe's slow: setting have them";
    chart.append(withTip(cell, () => [`${count(calls)} calls`, `${duration(2 ** (power - 1))} to ${duration(2 ** power)}`, span(stretch), advice]));
  }
  return chart;
}

/** @param {import("./api.js").Latencies} latencies @param {Range} range */
export function drawLatencies({ step, probes }, range) {
  const area = byId("latencies");
  const maps = probes.flatMap(({ probe, cells, slow }) => {
    const slowCalls = linkTo({ type: "slow", selector: selectorOf({ probe }), zoom: [] });
    const numbers = cells.split(",").map((cell) => cell.split(" ").map(Number));
    return [html("h3", {}, html("a", { href: slowCalls, class: "to-stacks", title: "Its slow calls" }, probe)), heatMap(probe, numbers, slow, step, range, area.clientWidth)];
  });
  show(area, maps.length ? maps : [empty("No timed calls in this range.")]);
}
