// What is being looked at. It lives in the URL's fragment, so every view has a link.

import { TYPES } from "./kinds.js";

/** @typedef {[from: number, until: number]} Range in Unix seconds */

/**
 * @typedef {object} View
 * @property {string} type
 * @property {number} last a range that ends now, in seconds; 0 for the recent past, and -1 for all that is kept
 * @property {Range | null} range a fixed range, which takes the place of `last`
 * @property {Range | null} baseline the range to compare with
 * @property {string} pod `namespace/name`
 * @property {string} selector
 * @property {string} search
 * @property {string} top `total` to sort the functions by that, and not by self
 * @property {string[]} zoom the keys of the boxes from the root down to the one zoomed into
 */

/** @param {string | null} text @returns {Range | null} */
function parseRange(text) {
  const [from, until] = (text ?? "").split("-").map(Number);
  return from < until && until < 1e11 ? [from, until] : null;
}

/** @returns {View} */
export function currentView() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const type = parameters.get("type") ?? "";
  return {
    type: Object.hasOwn(TYPES, type) ? type : "profile",
    last: Math.min(Math.max(Number(parameters.get("last")) || 0, -1), 1e8),
    range: parseRange(parameters.get("range")),
    baseline: parseRange(parameters.get("baseline")),
    pod: parameters.get("pod") ?? "",
    selector: parameters.get("selector") ?? "",
    search: parameters.get("search") ?? "",
    top: parameters.get("top") ?? "",
    zoom: parameters.getAll("zoom"),
  };
}

/** The link to the current view with some changes. @param {Partial<View>} changes */
export function linkTo(changes) {
  const { zoom, range, baseline, last, ...texts } = { ...currentView(), ...changes };
  const [fixed, before] = [range, baseline].map((own) => own?.map((time) => time.toFixed(3)).join("-") ?? "");
  const all = { ...texts, range: fixed, baseline: before, last: last && !range ? String(last) : "" };
  const parameters = new URLSearchParams(Object.entries(all).filter(([, value]) => value));
  for (const key of zoom) parameters.append("zoom", key);
  return `#${parameters}`;
}

/** The link to some stacks, with nothing of the current view. @param {string} type @param {Range} range @param {string} selector */
export const stacksLink = (type, [from, until], selector) =>
  // Times are rounded, and must not reach into the next window.
  linkTo({ type, range: until - from > 0.1 ? [from + 0.002, until - 0.002] : [from, until + 0.001], selector, baseline: null, pod: "", search: "", zoom: [] });

/** @param {Partial<View>} changes */
export function go(changes) {
  location.hash = linkTo(changes);
}
