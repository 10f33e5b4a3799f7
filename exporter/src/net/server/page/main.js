// Draws the current view, keeps it fresh, and wires the controls.

import { query } from "./api.js";
import { drawLatencies, drawTimeline } from "./charts.js";
import { allowScroll, byId, drawTip, empty, field, html, keepingPlace, notify, show } from "./dom.js";
import { carriedTo } from "./filters.js";
import { drawFlame, drawNoFlame } from "./flame.js";
import { clock, duration, span } from "./format.js";
import { TYPES } from "./kinds.js";
import { dataKey, fetchData, fetchState } from "./load.js";
import { drawState } from "./state.js";
import { drawDrops, drawStatus } from "./tables.js";
import { drawTop } from "./top.js";
import { currentView, go, linkTo } from "./view.js";

/** @typedef {import("./api.js").Flame} Flame */
/** @typedef {import("./api.js").Status} Status */
/** @typedef {import("./view.js").Range} Range */
/** @typedef {import("./view.js").View} View */

const LAST_SECONDS = [60, 300, 900, 3600, 6 * 3600, 86_400];
const REFRESH_MILLISECONDS = 10_000;
const FIRST_WINDOW_MILLISECONDS = 1000;
/** A page that is left open keeps the exporter busy for at most one part in this many of the time. */
const REST = 50;

/** @type {import("./load.js").State | null} */
let state = null;
/** @type {import("./load.js").Data} */
let data = null;
/** The view that was last asked for, and the one that last failed to load. */
let [asked, failed] = ["", ""];
let loading = new AbortController();
let refresh = 0;

async function load() {
  loading.abort();
  loading = new AbortController();
  const [{ signal }, view, began] = [loading, currentView(), performance.now()];
  clearTimeout(refresh);
  asked = dataKey(view);
  const inPlace = data?.key === asked ? keepingPlace : (/** @type {() => void} */ change) => change();
  let [pause, message] = [REFRESH_MILLISECONDS, ""];
  try {
    state = await fetchState(signal);
    inPlace(draw);
    data = (await fetchData(view, state.status, signal, data)) ?? data;
    failed = "";
    pause = state.status.history.until === null ? FIRST_WINDOW_MILLISECONDS : Math.max(pause, REST * Math.min(performance.now() - began - 200, 6000));
  } catch (error) {
    if (signal.aborted) return;
    failed = asked;
    const stale = state ? ` What is shown is as of ${clock(state.status.now)}.` : "";
    message = `This view could not be loaded: ${error instanceof Error ? error.message.trim() : error}.${error instanceof RangeError ? "" : stale}`;
  }
  inPlace(() => {
    notify("error", message);
    draw();
  });
  refresh = setTimeout(() => document.hidden || load(), pause);
}

/** Says where the stacks are not those of exactly the range, and why.
 * @param {string} name @param {Range} range @param {Flame} flame @param {Status} status @param {boolean} isFixed */
function remarks(name, [from, until], { kept, seconds, span: covered, incomplete }, { history }, isFixed) {
  if (history.from === null || history.until === null) return [];
  if (from >= history.until) return [`${name} lies after the newest stacks, which end at ${clock(history.until)}.`];
  const [gone, notes] = [Math.min(until, history.until) - from - kept, incomplete ? [`${name} is incomplete: ${incomplete}.`] : []];
  const amount = kept ? `${duration(gone)} of ${name.toLowerCase()}` : name;
  if (gone >= 1 && from < history.from - 1) notes.push(`${amount} is no longer kept: the history reaches back to ${clock(history.from)}.`);
  else if (gone >= 1) notes.push(`${amount} is not kept: pilotlight did not run then, or has removed it for room.`);
  if (seconds - kept > (isFixed ? 0.5 : kept / 4)) notes.push(`Stacks are kept in whole windows, so ${name.toLowerCase()} shows the ${duration(seconds)} of ${span(covered)}.`);
  return notes;
}

/** @param {string} id @param {[value: string, text: string][]} options @param {string} value */
function drawSelect(id, options, value) {
  show(field(id), options.map(([value, text]) => html("option", { value, "data-key": value }, text)));
  if (field(id).value !== value) field(id).value = value;
}

/** @param {View} view @param {Flame | null} flame */
function drawControls(view, flame) {
  for (const button of byId("types").children) {
    button.setAttribute("aria-pressed", String(button.getAttribute("value") === view.type));
  }
  const history = state?.status.history;
  const hasMore = history && (history.until ?? 0) - (history.from ?? 0) > history.recent_seconds + history.window_seconds;
  const lasts = [...new Set([0, ...LAST_SECONDS.filter((last) => hasMore || last <= 3600), ...(hasMore ? [-1] : []), view.last])];
  const name = (/** @type {number} */ last) => (last < 0 || (!last && !hasMore) ? "All that is kept" : `Last ${duration(last || (history?.recent_seconds ?? 0))}`);
  /** @type {[string, string][]} */
  const periods = lasts.filter((last) => last <= 0 || last === view.last || name(last) !== name(0)).map((last) => [`${last}`, name(last)]);
  if (view.range) periods.push(["fixed", span(flame?.kept ? flame.span : view.range)]);
  drawSelect("range", periods, view.range ? "fixed" : `${view.last}`);
  const pods = new Set(["", ...(data?.timeline.pods.map((pod) => pod.join("/")) ?? []), view.pod]);
  drawSelect("pod", [...pods].map((pod) => [pod, pod || "All pods and processes"]), view.pod);
  for (const id of /** @type {const} */ (["selector", "search"])) {
    if (document.activeElement !== field(id)) field(id).value = view[id];
  }
  byId("compare").setAttribute("aria-pressed", String(view.baseline !== null));
  show(byId("heading"), [TYPES[view.type].title]);
  show(byId("hint"), [view.baseline ? `against ${span(view.baseline)} · drag for the range, Shift-drag for the baseline` : "drag to choose a range · click a box to zoom"]);
}

/** Nothing of another view may stand under this one's heading. @param {View} view */
function drawWithoutData(view) {
  const text = failed === dataKey(view) ? "Not loaded. The error is above." : "Loading…";
  drawNoFlame(text);
  drawTop(null, view);
  notify("gone", "");
  show(byId("timeline"), []);
  for (const id of ["latencies", "drops"]) show(byId(id), [empty(text)]);
  byId("download").removeAttribute("href");
}

/** @param {View} view @param {import("./load.js").State} state @param {NonNullable<import("./load.js").Data>} data */
function drawData(view, { status, incidents }, { chosen, whole, flame, baseline, timeline, latencies, drops }) {
  const notes = remarks("This range", chosen, flame, status, view.range !== null);
  if (view.baseline && baseline) notes.push(...remarks("The baseline", view.baseline, baseline, status, true));
  notify("gone", notes.join(" "));
  const waiting = `No stacks yet. The first window closes within ${duration(status.history.window_seconds)} of the start.`;
  const unkept = status.history.until === null ? waiting : flame.kept ? "" : "Nothing is kept of this range.";
  drawTop(drawFlame(flame, baseline, view, unkept || whyEmpty(view, flame, status)), view);
  drawTimeline(timeline, whole, flame.kept ? flame.span : chosen, view, incidents);
  drawLatencies(latencies, chosen);
  const isOff = status.drops?.enabled === false;
  drawDrops(drops, isOff ? "Drops are not counted: drops.enabled is false." : flame.kept ? "No packets were dropped in this range." : "Nothing is kept of this range.");
  byId("download").setAttribute("href", `debug/pprof/${view.type}?${query(chosen, view)}`);
  byId("download").setAttribute("download", `${view.type}.pb.gz`);
}

/** A probe or an event that is down explains more than that nothing happened.
 * @param {View} view @param {Flame} flame @param {Status} status */
function whyEmpty({ type }, { empty: why }, { probes, events }) {
  const down = ({ slow: probes, events }[type] ?? []).filter(({ error }) => error).map(({ name, error }) => `${name} is down: ${error}`);
  return (down.length && why?.reason !== "no_match" ? `No stacks here. ${down.join(" ")}` : why?.message) ?? "No stacks here.";
}

function draw() {
  const view = currentView();
  const own = data?.key === dataKey(view) ? data : null;
  // A view that is shorter, if only while it loads, must not pull the page down.
  allowScroll(scrollY);
  drawControls(view, own?.flame ?? null);
  if (state) {
    drawState(state.status, state.incidents);
    drawStatus(state.status);
  } else if (failed) {
    show(byId("incidents"), [html("p", { class: "quiet" }, "Not loaded.")]);
  }
  if (state && own) drawData(view, state, own);
  else drawWithoutData(view);
  drawTip();
}

/** Compares with the time just before the range; if that is not kept, the range's second half with its first. */
function toggleComparison() {
  if (currentView().baseline || !data) return go({ baseline: null });
  const [from, until] = data.flame.kept ? data.flame.span : data.chosen;
  const [before, middle] = [from - (until - from), (from + until) / 2];
  // Times are rounded, and must not reach into the next window.
  const inside = (/** @type {number} */ start, /** @type {number} */ end) => /** @type {Range} */ ([start + 0.002, end - 0.002]);
  go(before >= (state?.status.history.from ?? from) ? { baseline: inside(before, from), range: inside(from, until) } : { baseline: inside(from, middle), range: inside(middle, until) });
}

/** Fixes the range, so that the link shows the same later. */
async function share() {
  if (data) go({ range: data.chosen });
  // Browsers give the clipboard only to pages from HTTPS or localhost.
  const copied = await navigator.clipboard?.writeText(location.href).then(() => true, () => false);
  byId("share").textContent = copied ? "Copied" : "Copy it from the address bar";
  setTimeout(() => (byId("share").textContent = "Copy link"), 3000);
}

for (const [type, { title }] of Object.entries(TYPES)) {
  byId("types").appendChild(html("button", { type: "button", value: type }, title)).onclick = () =>
    go({ type, zoom: [], selector: carriedTo(currentView().selector, type) });
}
field("range").onchange = () => go({ last: Number(field("range").value), range: null });
field("pod").onchange = () => go({ pod: field("pod").value, zoom: [] });
field("selector").onchange = () => go({ selector: field("selector").value });
field("search").oninput = () => location.replace(linkTo({ search: field("search").value }));
byId("compare").onclick = toggleComparison;
byId("share").onclick = share;
addEventListener("click", ({ target }) => target instanceof Element && target.closest(".to-stacks") && byId("stacks").scrollIntoView());
addEventListener("resize", draw);
addEventListener("keydown", ({ key }) => key === "Escape" && go({ zoom: [] }));
addEventListener("hashchange", () => {
  draw();
  if (asked !== dataKey(currentView())) load();
});
document.addEventListener("visibilitychange", () => document.hidden || load());
draw();
load();
