// The kinds of profile, which the server writes into the page.

import { byId } from "./dom.js";
import { count, cpus, duration } from "./format.js";

/**
 * @typedef {object} Kind
 * @property {string} route
 * @property {string} counted
 * @property {"count" | "sampled_time" | "elapsed_time"} measure
 */

/** Better titles than a descriptor gives. A kind needs no entry. @type {Record<string, string>} */
const TITLES = { profile: "CPU", offcpu: "Waiting", slow: "Slow calls" };

/** @param {Kind} kind */
function describe({ route, counted, measure }) {
  const title = TITLES[route] ?? route[0].toUpperCase() + route.slice(1);
  /** @param {number} value */
  const amount = (value) => (measure === "count" ? `${count(value)} ${counted}` : duration(value / 1e9));
  /** @param {number} perSecond */
  const rate = (perSecond) => (measure === "sampled_time" ? cpus(perSecond / 1e9) : `${amount(perSecond)}/s`);
  return { title, amount, rate };
}

/** @type {Kind[]} */
const kinds = JSON.parse(byId("kinds").textContent ?? "[]");

/** By the names of their routes. */
export const TYPES = Object.fromEntries(kinds.map((kind) => [kind.route, describe(kind)]));
