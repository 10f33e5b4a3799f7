// The kinds of profile, which the server writes into the page.

import { byId } from "./dom.js";
import { count, cpus, duration } from "./format.js";

/**
 * @typedef {object} Kind
 * @property {string} route
 * @property {string} counted
 * @property {"count" | "sampled_time" | "elapsed_time"} measure
 */

/** Better words than a descriptor gives: a title, and what it takes to get some stacks. A kind needs no entry.
 * @type {Record<string, [title: string, none: string]>} */
const WORDING = {
  profile: ["CPU", "No CPU samples here: the targets were idle, or the filters match nothing."],
  offcpu: ["Waiting", "No waits here. They are recorded with offcpu: {enabled: true}."],
  slow: ["Slow calls", "No slow calls here. A probe keeps the stack of each call that takes longer than its slow: setting."],
  drops: ["Drops", "No stacks of dropped packets here."],
  events: ["Events", "No stacks of events here. They are kept for the entries under events: that have stacks: true."],
};

/** @param {Kind} kind */
function describe({ route, counted, measure }) {
  const [title, none] = WORDING[route] ?? [route[0].toUpperCase() + route.slice(1), `No stacks of ${counted} here.`];
  /** @param {number} value */
  const amount = (value) => (measure === "count" ? `${count(value)} ${counted}` : duration(value / 1e9));
  /** @param {number} perSecond */
  const rate = (perSecond) => (measure === "sampled_time" ? cpus(perSecond / 1e9) : `${amount(perSecond)}/s`);
  return { title, none, amount, rate };
}

/** @type {Kind[]} */
const kinds = JSON.parse(byId("kinds").textContent ?? "[]");

/** By the names of their routes. */
export const TYPES = Object.fromEntries(kinds.map((kind) => [kind.route, describe(kind)]));
