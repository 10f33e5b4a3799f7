// Loads what the current view shows, and wires the controls.

import { fetchJson, query } from "./api.js";
import { drawLatencies, drawTimeline } from "./charts.js";
import { byId, field, html, notify } from "./dom.js";
import { drawFlame } from "./flame.js";
import { clock, duration, span } from "./format.js";
import { TYPES } from "./kinds.js";
import { drawDrops, drawStatus } from "./tables.js";
import { currentView, go, linkTo } from "./view.js";

/** @typedef {import("./api.js").Flame} Flame */
/** @typedef {import("./api.js").Status} Status */
/** @typedef {import("./view.js").Range} Range */
/** @typedef {import("./view.js").View} View */
/** @typedef {Awaited<ReturnType<typeof fetchView>>} Shown */

const RECENT_SECONDS = [60, 300, 900, 3600];
const REFRESH_MILLISECONDS = 10_000;
const FIRST_WINDOW_MILLISECONDS = 1000;
const WITHOUT_IDLE = '{idle!="true"}';

/** @type {Shown | null} */
let shown = null;
/** @type {import("./api.js").Drops | null} */
let earlierDrops = null;
let loading = new AbortController();
let refresh = 0;

/** What decides the data of a view, as opposed to its drawing. @param {View} view */
const dataKey = (view) => JSON.stringify({ ...view, search: "", zoom: [] });

/** Times come from the server, whose clock may differ from the browser's.
 * @param {View} view @param {Status} status */
function ranges(view, { history, started }) {
  const now = history.until ?? started + history.window_seconds;
  const oldest = Math.min(history.from ?? started, now - 0.001);
  /** @type {Range} */
  const chosen = view.range ?? [view.last ? now - view.last : oldest, now];
  const times = [oldest, now, ...chosen, ...(view.baseline ?? [])];
  /** @type {Range} */
  const whole = [Math.min(...times), Math.max(...times)];
  return { chosen, whole };
}

/** @param {View} view @param {AbortSignal} signal */
async function fetchView(view, signal) {
  /** @type {Status} */
  const status = await fetchJson("status", signal);
  const { chosen, whole } = ranges(view, status);
  /** @type {(name: string, range: Range) => Promise<any>} */
  const stacks = (name, range) => fetchJson(`page/api/${name}?type=${view.type}&${query(range, view)}`, signal);
  /** @type {[Flame, Flame | null, import("./api.js").Timeline, import("./api.js").Latencies, import("./api.js").Drops]} */
  const [flame, baseline, timeline, latencies, drops] = await Promise.all([
    stacks("flame", chosen),
    view.baseline && stacks("flame", view.baseline),
    stacks("timeline", whole),
    fetchJson(`page/api/latencies?${query(chosen)}`, signal),
    fetchJson("page/api/drops", signal),
  ]);
  return { key: dataKey(view), status, chosen, whole, flame, baseline, timeline, latencies, drops };
}

async function load() {
  loading.abort();
  loading = new AbortController();
  const { signal } = loading;
  clearTimeout(refresh);
  try {
    const fetched = await fetchView(currentView(), signal);
    // A rate needs readings some way apart.
    if (shown && fetched.drops.time - shown.drops.time > 1) earlierDrops = shown.drops;
    shown = fetched;
    notify("error", "");
    draw();
  } catch (error) {
    if (signal.aborted) return;
    notify("error", `This view could not be loaded: ${error instanceof Error ? error.message : error}`);
  }
  const isWaiting = shown?.status.history.until === null;
  refresh = setTimeout(() => document.hidden || load(), isWaiting ? FIRST_WINDOW_MILLISECONDS : REFRESH_MILLISECONDS);
}

/** Says how much of a range has no stacks, and why; nothing if all of it has.
 * @param {string} name @param {Range} range @param {Flame} flame @param {Status} status */
function missing(name, [from, until], { kept }, { history, started }) {
  if (history.from === null || history.until === null) return "";
  const gone = Math.min(until, history.until) - from - kept;
  if (gone < 1 && from < history.until) return "";
  if (from >= history.until) return `${name} lies after the newest stacks, which end at ${clock(history.until)}.`;
  const start = history.from - started > history.window_seconds ? "the history reaches back to" : "pilotlight has run since";
  const amount = kept ? `${duration(gone)} of ${name.toLowerCase()}` : name;
  return `${amount} is no longer kept: ${start} ${clock(history.from)}.`;
}

/** @param {string} id @param {[value: string, text: string][]} options @param {string} value */
function drawSelect(id, options, value) {
  const select = field(id);
  // Replacing the options would close the list under the pointer.
  if (select.dataset.options !== JSON.stringify(options)) {
    select.dataset.options = JSON.stringify(options);
    select.replaceChildren(...options.map(([value, text]) => html("option", { value }, text)));
  }
  select.value = value;
}

/** @param {View} view */
function drawControls(view) {
  for (const button of byId("types").children) {
    button.setAttribute("aria-pressed", String(button.getAttribute("value") === view.type));
  }
  /** @type {[string, string][]} */
  const periods = [...new Set([0, ...RECENT_SECONDS, view.last])].map((last) => [`${last}`, last ? `Last ${duration(last)}` : "All that is kept"]);
  if (view.range) periods.push(["fixed", span(view.range)]);
  drawSelect("range", periods, view.range ? "fixed" : `${view.last}`);
  const pods = new Set(["", ...(shown?.timeline.pods.map((pod) => pod.join("/")) ?? []), view.pod]);
  drawSelect("pod", [...pods].map((pod) => [pod, pod || "All pods and processes"]), view.pod);
  for (const id of /** @type {const} */ (["selector", "search"])) {
    if (document.activeElement !== field(id)) field(id).value = view[id];
  }
  byId("compare").setAttribute("aria-pressed", String(view.baseline !== null));
  byId("heading").textContent = TYPES[view.type].title;
  byId("hint").textContent = view.baseline
    ? `against ${span(view.baseline)} · drag for the range, Shift-drag for the baseline`
    : "drag to choose a range · click a box to zoom";
}

function draw() {
  const view = currentView();
  drawControls(view);
  if (shown?.key !== dataKey(view)) return;
  const { status, chosen, whole, flame, baseline } = shown;
  const notes = [missing("This range", chosen, flame, status)];
  if (view.baseline && baseline) notes.push(missing("The baseline", view.baseline, baseline, status));
  notify("gone", notes.filter(Boolean).join(" "));
  const waiting = `No stacks yet. The first window closes within ${duration(status.history.window_seconds)} of the start.`;
  const whyEmpty = status.history.until === null ? waiting : flame.kept ? TYPES[view.type].none : "Nothing is kept of this range.";
  drawFlame(flame, baseline, view, whyEmpty);
  drawTimeline(shown.timeline, whole, chosen, view);
  drawLatencies(shown.latencies, chosen);
  drawDrops(shown.drops, earlierDrops);
  drawStatus(status);
  byId("download").setAttribute("href", `debug/pprof/${view.type}?${query(chosen, view)}`);
  byId("download").setAttribute("download", `${view.type}.pb.gz`);
}

/** Compares with the time just before the range; if that is not kept, the range's second half with its first. */
function toggleComparison() {
  if (currentView().baseline || !shown) return go({ baseline: null });
  const [from, until] = shown.chosen;
  const [before, middle] = [from - (until - from), (from + until) / 2];
  go(before >= (shown.status.history.from ?? from) ? { baseline: [before, from], range: [from, until] } : { baseline: [from, middle], range: [middle, until] });
}

/** Fixes the range, so that the link shows the same later. */
async function share() {
  if (shown) go({ range: shown.chosen });
  // Browsers give the clipboard only to pages from HTTPS or localhost.
  const copied = await navigator.clipboard?.writeText(location.href).then(() => true, () => false);
  byId("share").textContent = copied ? "Copied" : "Copy it from the address bar";
  setTimeout(() => (byId("share").textContent = "Copy link"), 3000);
}

/** Idle threads would bury the other waits, so they are filtered out unless there is a filter already. @param {string} type */
function showType(type) {
  const own = currentView().selector.replace(WITHOUT_IDLE, "");
  go({ type, zoom: [], selector: own || (type === "offcpu" ? WITHOUT_IDLE : "") });
}

for (const [type, { title }] of Object.entries(TYPES)) {
  byId("types").appendChild(html("button", { type: "button", value: type }, title)).onclick = () => showType(type);
}
field("range").onchange = () => go({ last: Number(field("range").value), range: null });
field("pod").onchange = () => go({ pod: field("pod").value, zoom: [] });
field("selector").onchange = () => go({ selector: field("selector").value });
field("search").oninput = () => location.replace(linkTo({ search: field("search").value }));
byId("compare").onclick = toggleComparison;
byId("share").onclick = share;
addEventListener("resize", draw);
addEventListener("keydown", ({ key }) => key === "Escape" && go({ zoom: [] }));
addEventListener("hashchange", () => {
  draw();
  if (shown?.key !== dataKey(currentView())) load();
  else notify("error", "");
});
document.addEventListener("visibilitychange", () => document.hidden || load());
draw();
load();
