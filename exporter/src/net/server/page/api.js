// What the server answers.

/** @typedef {import("./view.js").Range} Range */

/**
 * @typedef {object} Status
 * @property {string} node
 * @property {string} kernel
 * @property {string} version
 * @property {number} now by the server's clock
 * @property {string} [recording] the bundle or folder that is shown, in place of a running exporter
 * @property {{window_seconds: number, recent_seconds: number, from: number | null, until: number | null}} history
 * @property {string[]} [failures]
 * @property {{error: string | null}} [config]
 * @property {{warning: string | null}} [memory]
 * @property {{dir: string | null, error: string | null, warning: string | null}} [storage]
 * @property {{filtered: boolean, matched: boolean}} [targets]
 * @property {Collector} [cpu]
 * @property {Collector} [offcpu]
 * @property {Collector} [delays]
 * @property {{enabled: boolean, problems: string[]}} [drops]
 * @property {{name: string, error: string | null, notes: string[]}[]} [events]
 * @property {{name: string, at: number, from: number, until: number}[]} snapshots
 * @property {Probe[]} [probes]
 * @property {{name: string, endpoint: string, behind_windows: number | null, error: string | null, paused: boolean}[]} sinks
 */

/** @typedef {{enabled: boolean, error: string | null}} Collector */

/** @typedef {{text: string, stack?: string[], profile?: {route: string, selector: string}}} Evidence */
/** @typedef {{cause: string, headline: string, why: string, fix: string, from: number, until: number, victim: {netns: string | null}, evidence: Evidence[]}} Finding */
/** @typedef {{id: string, ongoing: boolean, from: number, until: number, findings: Finding[]}} Incident */

/**
 * @typedef {object} Probe
 * @property {string} name
 * @property {boolean} up
 * @property {string | null} error
 * @property {string[]} warnings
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
 * @property {Range} span from the start of the first to the end of the last
 * @property {{reason: string, message: string} | null} empty
 * @property {string | null} incomplete
 * @property {[depth: number, name: string, isKernel: boolean, total: number, own: number, isRuntime: boolean][]} nodes depth first
 */

/** @typedef {{step: number, points: [end: number, sum: number][], pods: [namespace: string, name: string][]}} Timeline */

/** A cell is `column power calls`: that many calls took up to 2^power seconds. Commas part the cells.
 * `slow` are the powers of the calls whose stacks were kept.
 * @typedef {{step: number, probes: {probe: string, cells: string, slow: number[]}[]}} Latencies */

/** @typedef {{labels: Record<string, string>, packets: number, from: number, until: number}} Drop */

/** A request that the server refuses as wrong throws a RangeError.
 * @param {string} path @param {AbortSignal} signal @param {number} seconds how long to wait */
export async function fetchJson(path, signal, seconds) {
  const deadline = AbortSignal.timeout(seconds * 1000);
  try {
    const response = await fetch(new URL(path, location.origin + location.pathname), { signal: AbortSignal.any([signal, deadline]) });
    if (!response.ok) throw new (response.status === 400 ? RangeError : Error)(await response.text());
    return await response.json();
  } catch (error) {
    if (deadline.aborted) throw new Error(`pilotlight has not answered for ${seconds} s`, { cause: error });
    throw error instanceof TypeError ? new Error("pilotlight cannot be reached", { cause: error }) : error;
  }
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
