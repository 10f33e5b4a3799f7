// The flame graph, of one range or of two compared.

import { byId, empty, html, show, withTip } from "./dom.js";
import { percent } from "./format.js";
import { TYPES } from "./kinds.js";
import { go } from "./view.js";

/** @typedef {import("./api.js").Flame} Flame */
/** @typedef {import("./view.js").View} View */

/**
 * @typedef {object} Box
 * @property {string} name
 * @property {keyof typeof HUES} code
 * @property {string[]} path the keys from the root's child down to this box
 * @property {[number, number]} totals in the chosen range and in the baseline
 * @property {[number, number]} own
 * @property {Map<string, Box>} children
 */

/** Each kind of code has hues from the first on, over so many degrees. */
const HUES = { native: [14, 28], runtime: [95, 45], kernel: [198, 22] };
const ROW_PIXELS = 20;
const NARROWEST_PIXELS = 2;
const NARROWEST_NAMED_PIXELS = 28;

/** One tree of both. Compared values are per second, since the ranges may differ in length.
 * @param {Flame} chosen @param {Flame | null} baseline */
function merge(chosen, baseline) {
  /** @type {(name: string, code: Box["code"], path: string[]) => Box} */
  const box = (name, code, path) => ({ name, code, path, totals: [0, 0], own: [0, 0], children: new Map() });
  const line = [box("total", "native", [])];
  [chosen, baseline].forEach((flame, side) => {
    for (const [depth, name, isKernel, total, own, isRuntime] of flame?.nodes ?? []) {
      if (depth > 0) {
        const [parent, key] = [line[depth - 1], isKernel ? `${name}_[k]` : name];
        line[depth] = parent.children.get(key) ?? box(name, isKernel ? "kernel" : isRuntime ? "runtime" : "native", [...parent.path, key]);
        parent.children.set(key, line[depth]);
      }
      const scale = baseline && flame ? flame.seconds : 1;
      line[depth].totals[side] += total / scale;
      line[depth].own[side] += own / scale;
    }
  });
  return line[0];
}

/** @param {Box} box */
const weight = (box) => box.totals[0] + box.totals[1];

/** @param {string} text */
function hash(text) {
  let sum = 0;
  for (let index = 0; index < text.length; index++) sum = (Math.imul(sum, 31) + text.charCodeAt(index)) >>> 0;
  return sum;
}

/** @param {Box["code"]} code @param {number} shade from 0 to 1 */
const hue = (code, shade) => `hsl(${HUES[code][0] + HUES[code][1] * shade} var(--box-saturation) var(--box-light))`;

/** @param {Box} box @param {boolean} comparing */
function colour({ name, code, path, totals: [now, before] }, comparing) {
  if (comparing) {
    const change = Math.round((100 * Math.abs(now - before)) / Math.max(now, before));
    return `color-mix(in srgb, var(${now > before ? "--more" : "--less"}) ${change}%, var(--neutral))`;
  }
  return path.length <= 1 ? "var(--neutral)" : hue(code, (hash(name) % 997) / 997);
}

/** @param {Box} box @param {Box} root @param {View} view */
function describe({ name, code, totals: [now, before], own }, root, view) {
  const { amount, rate } = TYPES[view.type];
  const title = code === "kernel" ? `${name} (kernel)` : name;
  if (!view.baseline) return [title, `${amount(now)}, ${percent(now / root.totals[0])} of all`, `${amount(own[0])} in itself`];
  const change = before ? `${now >= before ? "+" : ""}${percent(now / before - 1)}` : "new";
  return [title, `${rate(now)} (${change})`, `${rate(before)} in the baseline`];
}

/** The weight, on one side, of the stacks that have a matching box.
 * @param {Box} box @param {(box: Box) => boolean} matches @param {number} side @returns {number} */
function matched(box, matches, side) {
  return matches(box) ? box.totals[side] : [...box.children.values()].reduce((sum, child) => sum + matched(child, matches, side), 0);
}

/** The share of what is shown that matches, in each range by itself.
 * @param {Box} focus @param {(box: Box) => boolean} matches @param {boolean} comparing */
function describeMatches(focus, matches, comparing) {
  const [now, before] = focus.totals.map((total, side) => percent(total ? matched(focus, matches, side) / total : 0));
  return `${now} ${focus.path.length ? `of ${focus.name} ` : ""}matches${comparing ? `, and ${before} in the baseline` : ""}`;
}

/** @param {boolean} comparing */
function drawLegend(comparing) {
  const entries = comparing
    ? [["var(--more)", "more than the baseline"], ["var(--less)", "less"]]
    : [[hue("runtime", 0.5), "interpreted or JIT"], [hue("native", 0.5), "native"], [hue("kernel", 0.5), "kernel"]];
  show(byId("legend"), entries.map(([background, meaning]) => {
    const swatch = html("i");
    swatch.style.background = background;
    return html("span", {}, swatch, meaning);
  }));
}

/** @param {string} why */
export function drawNoFlame(why) {
  byId("flame").style.height = "";
  show(byId("flame"), [empty(why)]);
  for (const id of ["matched", "legend"]) show(byId(id), []);
}

/** Returns the box that is zoomed into, or null if there are no stacks.
 * @param {Flame} chosen @param {Flame | null} baseline @param {View} view @param {string} whyEmpty */
export function drawFlame(chosen, baseline, view, whyEmpty) {
  const [area, root, search] = [byId("flame"), merge(chosen, baseline), view.search.toLowerCase()];
  const matches = (/** @type {Box} */ box) => search !== "" && box !== root && box.name.toLowerCase().includes(search);
  if (!weight(root)) {
    drawNoFlame(whyEmpty);
    return null;
  }
  drawLegend(baseline !== null);

  const [boxes, pixels] = [/** @type {HTMLElement[]} */ ([]), area.clientWidth];
  let rows = 0;
  /** @type {(box: Box, left: number, width: number) => HTMLElement} */
  const place = (box, left, width) => {
    const label = width * pixels < NARROWEST_NAMED_PIXELS ? "" : box.name;
    const element = html("button", { class: "box", type: "button", "aria-label": box.name, "data-key": hash(box.path.join(";")) }, label);
    const background = matches(box) ? "var(--match)" : colour(box, baseline !== null);
    Object.assign(element.style, { left: `${left * 100}%`, width: `${width * 100}%`, top: `${box.path.length * ROW_PIXELS}px`, background });
    element.onclick = () => go({ zoom: box.path });
    boxes.push(withTip(element, () => describe(box, root, view)));
    rows = Math.max(rows, box.path.length + 1);
    return element;
  };
  let focus = root;
  for (const key of view.zoom) {
    const child = focus.children.get(key);
    if (!child) break;
    place(focus, 0, 1).classList.add("above");
    focus = child;
  }
  /** @type {(box: Box, left: number) => void} */
  const descend = (box, left) => {
    if ((weight(box) / weight(focus)) * pixels < NARROWEST_PIXELS) return;
    place(box, left, weight(box) / weight(focus));
    for (const child of box.children.values()) {
      descend(child, left);
      left += weight(child) / weight(focus);
    }
  };
  descend(focus, 0);
  area.style.height = `${rows * ROW_PIXELS}px`;
  show(area, boxes);
  show(byId("matched"), [search ? describeMatches(focus, matches, baseline !== null) : ""]);
  return focus;
}
