// Fetches what a view shows.

import { fetchJson, query } from "./api.js";

/** @typedef {import("./api.js").Flame} Flame */
/** @typedef {import("./api.js").Status} Status */
/** @typedef {import("./view.js").Range} Range */
/** @typedef {import("./view.js").View} View */
/** @typedef {Awaited<ReturnType<typeof fetchState>>} State */
/** @typedef {Awaited<ReturnType<typeof fetchData>>} Data */

/** The status takes two seconds at most. Days of stacks can take longer. */
const STATUS_SECONDS = 6;
const QUERY_SECONDS = 30;
/** The timeline of a fixed range shows at least this many windows on either side. */
const CONTEXT_WINDOWS = 9;

/** What decides the data of a view, as opposed to its drawing. @param {View} view */
export const dataKey = (view) => JSON.stringify({ ...view, search: "", top: "", zoom: [] });

/** Times come from the server, whose clock may differ from the browser's.
 * @param {View} view @param {Status} status */
function ranges(view, { history, now: serverTime }) {
  const now = history.until ?? serverTime;
  const oldest = Math.min(history.from ?? now - history.window_seconds, now - 0.001);
  const recent = view.last < 0 ? oldest : Math.max(oldest, now - history.recent_seconds);
  /** @type {Range} */
  const chosen = view.range ?? [view.last > 0 ? now - view.last : recent, now];
  const margin = view.range ? Math.max(2 * (chosen[1] - chosen[0]), CONTEXT_WINDOWS * history.window_seconds) : 0;
  const times = [...chosen, Math.min(now, Math.max(oldest, chosen[0] - margin)), Math.min(now, chosen[1] + margin), ...(view.baseline ?? [])];
  /** @type {Range} */
  const whole = [Math.min(...times), Math.max(...times)];
  return { chosen, whole };
}

/** @param {AbortSignal} signal */
export async function fetchState(signal) {
  /** @type {Status} */
  const status = await fetchJson("status", signal, STATUS_SECONDS);
  /** @type {{incidents: import("./api.js").Incident[]}} */
  const { incidents } = await fetchJson("incidents", signal, QUERY_SECONDS);
  return { status, incidents };
}

/** The data of a time that has ended does not change, so `before` is kept if it is of the same.
 * @param {View} view @param {Status} status @param {AbortSignal} signal @param {{stamp: string} | null} before */
export async function fetchData(view, status, signal, before) {
  const { chosen, whole } = ranges(view, status);
  const stamp = JSON.stringify([dataKey(view), chosen, whole, Math.min(whole[1], status.history.until ?? 0), status.storage?.warning]);
  if (before?.stamp === stamp) return null;
  /** @type {(name: string, range: Range) => Promise<any>} */
  const stacks = (name, range) => fetchJson(`page/api/${name}?type=${view.type}&${query(range, view)}`, signal, QUERY_SECONDS);
  /** @type {[Flame, Flame | null, import("./api.js").Timeline, import("./api.js").Latencies, {rows: import("./api.js").Drop[]}]} */
  const [flame, baseline, timeline, latencies, drops] = await Promise.all([
    stacks("flame", chosen),
    view.baseline && stacks("flame", view.baseline),
    stacks("timeline", whole),
    fetchJson(`page/api/latencies?${query(chosen)}`, signal, QUERY_SECONDS),
    fetchJson(`page/api/dropped?${query(chosen)}`, signal, QUERY_SECONDS),
  ]);
  return { key: dataKey(view), stamp, chosen, whole, flame, baseline, timeline, latencies, drops: drops.rows };
}
