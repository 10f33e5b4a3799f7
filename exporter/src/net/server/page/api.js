// What the server answers.

/** @typedef {import("./view.js").Range} Range */

/**
 * @typedef {object} Status
 * @property {string} node
 * @property {string} kernel
 * @property {string} version
 * @property {number} started
 * @property {{window_seconds: number, from: number | null, until: number | null}} history
 * @property {{name: string, at: number, from: number, until: number}[]} snapshots
 * @property {Probe[]} [probes]
 * @property {{name: string, endpoint: string, behind_windows: number | null, error: string | null, paused: boolean}[]} sinks
 */

/**
 * @typedef {object} Probe
 * @property {string} name
 * @property {boolean} up
 * @property {string | null} error
 * @property {string} mechanism
 * @property {number} calls
 * @property {number} coverage 1 while its counts are exact
 * @property {number} cost in CPUs
 * @property {number} partial_share of the timed calls, those whose time ends at a jump out of the function
 */

/**
 * @typedef {object} Flame
 * @property {number} seconds the length of the windows that were summed
 * @property {number} kept how much of the range they cover
 * @property {[depth: number, name: string, isKernel: boolean, total: number, own: number][]} nodes depth first
 */

/** @typedef {{step: number, points: [end: number, sum: number][], pods: [namespace: string, name: string][]}} Timeline */

/** A cell is `column power calls`: that many calls took up to 2^power seconds. Commas part the cells.
 * @typedef {{step: number, probes: {probe: string, cells: string}[]}} Latencies */

/** @typedef {{time: number, rows: {labels: Record<string, string>, packets: number}[]}} Drops */

/** @param {string} path @param {AbortSignal} signal */
export async function fetchJson(path, signal) {
  const response = await fetch(new URL(path, location.origin + location.pathname), { signal });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** The query string for a range, with a view's filters.
 * @param {Range} range @param {{pod: string, selector: string}} [filters] */
export function query([from, until], filters) {
  const parameters = new URLSearchParams({ from: String(from), until: String(until) });
  if (filters?.selector) {
    const text = filters.selector.trim();
    parameters.set("selector", text.includes("{") ? text : `{${text}}`);
  }
  if (filters?.pod) {
    const [namespace, name = ""] = filters.pod.split("/");
    parameters.set("namespace", namespace);
    parameters.set("pod", name);
  }
  return parameters.toString();
}
