// The table of the functions that take most, among the stacks that the flame graph shows.

import { byId, html, show, table } from "./dom.js";
import { percent } from "./format.js";
import { TYPES } from "./kinds.js";
import { linkTo } from "./view.js";

/** @typedef {import("./flame.js").Box} Box */
/** @typedef {{name: string, isKernel: boolean, self: [number, number], total: [number, number]}} Row */

const ROWS = 25;

/** A function that calls itself counts once in each stack. @param {Box} focus */
function functions(focus) {
  /** @type {Map<string, Row>} */
  const rows = new Map();
  /** @type {Set<string>} */
  const callers = new Set();
  /** @param {Box} box */
  const visit = ({ name, code, path, totals, own, children }) => {
    const key = path.at(-1) ?? "";
    // The first boxes name the process, or a drop's reason and socket.
    const isFunction = path.length > 1 && !(name.startsWith("[") && children.size);
    const isOutermost = isFunction && !callers.has(key);
    if (isFunction) {
      const row = rows.get(key) ?? { name, isKernel: code === "kernel", self: [0, 0], total: [0, 0] };
      for (const side of [0, 1]) {
        row.self[side] += own[side];
        if (isOutermost) row.total[side] += totals[side];
      }
      rows.set(key, row);
    }
    if (isOutermost) callers.add(key);
    children.forEach(visit);
    if (isOutermost) callers.delete(key);
  };
  visit(focus);
  return [...rows];
}

/** @param {Box | null} focus null while there is no graph @param {import("./view.js").View} view */
export function drawTop(focus, view) {
  byId("top").parentElement?.toggleAttribute("hidden", !focus);
  if (!focus) return;
  const [order, { amount, rate }] = [view.top === "total" ? "total" : "self", TYPES[view.type]];
  const by = /** @type {"self" | "total"} */ (order);
  const rows = functions(focus).filter(([, row]) => row[by][0] + row[by][1] > 0).sort(([, a], [, b]) => b[by][0] - a[by][0] || b[by][1] - a[by][1]);
  /** @param {[number, number]} values */
  const cell = ([now, before]) => html("span", {}, view.baseline ? rate(now) : amount(now), " ",
    html("span", { class: "quiet share" }, view.baseline ? `was ${rate(before)}` : percent(now / focus.totals[0])));
  /** @type {(name: string, top: string) => HTMLElement} */
  const heading = (name, top) => html("a", { href: linkTo({ top }), class: (top || "self") === by ? "sorted" : "", title: "Sort by this" }, name);
  show(byId("top"), [table(["Function"], [heading("Self", ""), heading("Total", "total")], rows.slice(0, ROWS).map(([key, { name, isKernel, self, total }]) =>
    [key, [html("a", { href: linkTo({ search: name }), class: isKernel ? "kernel" : "", title: "Find it in the graph" }, name), cell(self), cell(total)]]))]);
}
