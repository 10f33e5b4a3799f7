// The drops of the chosen range, and the state of probes, snapshots and sinks.

import { byId, empty, html, show, table } from "./dom.js";
import { selectorOf } from "./filters.js";
import { clock, count, percent, span } from "./format.js";
import { linkTo, stacksLink } from "./view.js";

/** @typedef {import("./api.js").Drop} Drop */

const DROP_ROWS = 100;

/**
 * Without rows, shows `none`, or if there is no such text hides the table's section.
 * @param {string} id
 * @param {string[]} words the headings of the columns of text
 * @param {string[]} numbers those of the columns of numbers, which follow
 * @param {[key: string, cells: (Node | string)[]][]} rows
 */
function drawTable(id, words, numbers, rows, none = "") {
  show(byId(id), [rows.length ? table(words, numbers, rows) : empty(none)]);
  byId(id).parentElement?.toggleAttribute("hidden", !rows.length && !none);
}

/** @param {Record<string, string>} labels */
function place({ pod, namespace, netns, interface: device, comm, protocol, port }) {
  const socket = [comm, protocol, port && `:${port}`].filter(Boolean).join(" ");
  return [socket, pod ? `${namespace}/${pod}` : netns, device].filter(Boolean).join(" · ");
}

/** The selector of one row's stacks. It names a missing label only if that tells the row from another.
 * @param {Drop} row @param {Drop[]} rows */
function selectorFor({ labels }, rows) {
  const own = Object.fromEntries(Object.entries(labels).filter(([name]) => name !== "stage" && (name !== "class" || !labels.reason)));
  const alike = rows.filter((other) => Object.entries(own).every(([name, value]) => other.labels[name] === value));
  for (const name of alike.flatMap((other) => Object.keys(other.labels))) if (!(name in labels)) own[name] = "";
  return selectorOf(own);
}

/** Losses come first. @param {Drop[]} rows @param {string} none */
export function drawDrops(rows, none) {
  const isLoss = (/** @type {Drop} */ row) => row.labels.class === "loss";
  const sorted = [...rows].sort((a, b) => Number(isLoss(b)) - Number(isLoss(a)) || b.packets - a.packets);
  drawTable("drops", ["Reason", "Class", "Place", "When"], ["Packets"], sorted.slice(0, DROP_ROWS).map((row) => {
    const { labels, packets, from, until } = row;
    const stacks = { href: stacksLink("drops", [from, until], selectorFor(row, rows)), class: "to-stacks", title: "Its timeline and stacks" };
    return [JSON.stringify(labels), [
      labels.reason ? html("a", stacks, [labels.reason, labels.function].filter(Boolean).join(" in ")) : "(all others)",
      html("span", { class: isLoss(row) ? "bad" : "quiet", title: [labels.direction, labels.stage].filter(Boolean).join(" · ") }, labels.class ?? "loss"),
      place(labels),
      span([from, until]),
      count(packets),
    ]];
  }), none);
}

/** @param {string | null} error @param {string} otherwise */
const state = (error, otherwise) => html("span", { class: error ? "bad" : "good" }, error ?? otherwise);

/** @param {import("./api.js").Status} status */
export function drawStatus({ probes, snapshots, sinks }) {
  drawTable("probes", ["Probe", "State", "Mechanism"], ["Calls", "Coverage", "Cost, of a CPU"],
    (probes ?? []).map(({ name, up, error, mechanism, calls, coverage, cost, partial_share: partial }) =>
      [name, [name, state(error ?? (partial ? `attached; ${percent(partial)} of calls are timed only up to a jump` : null), "attached"),
        up ? mechanism : "", count(calls), up ? percent(coverage) : "", up ? percent(cost) : ""]]),
    probes ? "No probe is configured." : "");
  drawTable("snapshots", ["Event", "At", "Range"], [], [...snapshots].reverse().map(({ name, at, from, until }) =>
    [`${name} ${at}`, [name, clock(at), html("a", { href: linkTo({ range: [from, until], zoom: [] }), class: "to-stacks" }, span([from, until]))]]));
  drawTable("sinks", ["Sink", "Endpoint", "State"], ["Windows behind"], sinks.map(({ name, endpoint, error, paused, behind_windows: behind }) =>
    [name, [name, endpoint, state(error, paused ? "paused: the back end takes no metrics" : "no errors"), behind === null ? "" : count(behind)]]));
}
