// The drop ledger, and the state of probes, snapshots and sinks.

import { byId, empty, html } from "./dom.js";
import { clock, count, percent, span } from "./format.js";
import { linkTo } from "./view.js";

/** @typedef {import("./api.js").Drops} Drops */

const LEDGER_ROWS = 100;

/**
 * Without rows, shows `none`, or if there is no such text hides the table's section.
 * @param {string} id
 * @param {string[]} words the headings of the columns of text
 * @param {string[]} numbers those of the columns of numbers, which follow
 * @param {(Node | string)[][]} rows
 */
function drawTable(id, words, numbers, rows, none = "") {
  /** @type {(tag: string, cells: (Node | string)[]) => HTMLElement} */
  const line = (tag, cells) => html("tr", {}, ...cells.map((cell, index) => html(tag, index < words.length ? {} : { class: "number" }, cell)));
  const table = html("table", {}, line("th", [...words, ...numbers]), ...rows.map((cells) => line("td", cells)));
  byId(id).replaceChildren(rows.length ? table : empty(none));
  byId(id).parentElement?.toggleAttribute("hidden", !rows.length && !none);
}

/** @param {Record<string, string>} labels */
function place({ pod, namespace, netns, interface: device }) {
  return [pod ? `${namespace}/${pod}` : netns, device].filter(Boolean).join(" · ");
}

/** What is lost now comes first. @param {Drops} drops @param {Drops | null} before the reading before, for rates */
export function drawDrops(drops, before) {
  const earlier = new Map(before?.rows.map((row) => [JSON.stringify(row.labels), row.packets]));
  const rows = drops.rows.map(({ labels, packets }) => {
    const gained = Math.max(0, packets - (earlier.get(JSON.stringify(labels)) ?? 0));
    return { labels, packets, isLoss: labels.class === "loss", rate: before ? gained / (drops.time - before.time) : null };
  });
  rows.sort((a, b) => Number(b.isLoss) - Number(a.isLoss) || (b.rate ?? 0) - (a.rate ?? 0) || b.packets - a.packets);
  const cells = rows.slice(0, LEDGER_ROWS).map(({ labels, packets, isLoss, rate }) => {
    const stacks = linkTo({ type: "drops", selector: `{reason=${JSON.stringify(labels.reason)}}`, zoom: [] });
    return [
      labels.reason ? html("a", { href: stacks, title: "Its stacks" }, labels.reason) : "(past the series limit)",
      html("span", { class: isLoss ? "bad" : "quiet" }, labels.class),
      [labels.direction, labels.stage].filter(Boolean).join(" · "),
      place(labels),
      count(packets),
      rate === null ? "" : count(rate),
    ];
  });
  drawTable("drops", ["Reason", "Class", "Stage", "Place"], ["Packets", "Per second"], cells, "No drops have been counted.");
}

/** @param {string | null} error @param {string} otherwise */
const state = (error, otherwise) => html("span", { class: error ? "bad" : "good" }, error ?? otherwise);

/** @param {import("./api.js").Status} status */
export function drawStatus({ node, kernel, version, probes = [], snapshots, sinks }) {
  document.title = `${node} · pilotlight`;
  byId("node").textContent = `${node} · Linux ${kernel} · v${version}`;
  const probeRows = probes.map(({ name, up, error, mechanism, calls, coverage, cost, partial_share: partial }) =>
    [name, state(error ?? (partial ? `attached; ${percent(partial)} of calls are timed only up to a jump` : null), "attached"), up ? mechanism : "", count(calls), up ? percent(coverage) : "", up ? percent(cost) : ""]);
  drawTable("probes", ["Probe", "State", "Mechanism"], ["Calls", "Coverage", "Cost, of a CPU"], probeRows, "No probe is configured.");
  const snapshotRows = snapshots.map(({ name, at, from, until }) =>
    [name, clock(at), html("a", { href: linkTo({ range: [from, until], zoom: [] }) }, span([from, until]))]);
  drawTable("snapshots", ["Event", "At", "Range"], [], snapshotRows.reverse());
  const sinkRows = sinks.map(({ name, endpoint, error, paused, behind_windows: behind }) =>
    [name, endpoint, state(error, paused ? "paused: the back end takes no metrics" : "no errors"), behind === null ? "" : count(behind)]);
  drawTable("sinks", ["Sink", "Endpoint", "State"], ["Windows behind"], sinkRows);
}
