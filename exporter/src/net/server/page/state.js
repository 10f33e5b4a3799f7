// What the page opens with: the node's incidents, and anything that is wrong with pilotlight itself.

import { byId, html, show } from "./dom.js";
import { selectorOf } from "./filters.js";
import { clock, count, duration, roughly, span } from "./format.js";
import { stacksLink } from "./view.js";

/** @typedef {import("./api.js").Status} Status */
/** @typedef {import("./api.js").Incident} Incident */

/** Each with what it is about, and whether that does not work at all. @param {Status} status */
function problems({ failures = [], config, memory, storage, targets, cpu, offcpu, delays, drops, probes = [], events = [], sinks }) {
  /** @type {[subject: string, texts: (string | null | undefined | false)[], isBad: boolean][]} */
  const all = [
    ["pilotlight", failures, true],
    ["The last reload was refused, and the old config still runs", [config?.error], true],
    ["Nothing is being stored", [storage?.error], true],
    ["Storage", [storage?.warning], false],
    ["Memory", [memory?.warning], false],
    ["Targets", [targets?.matched === false && "nothing on this node matches them"], false],
    ["CPU stacks", [cpu?.error], true],
    ["Off-CPU stacks", [offcpu?.error], true],
    ["Delays", [delays?.error], false],
    ["Drops", drops?.problems ?? [], false],
  ];
  for (const { name, error, warnings } of probes) all.push([`Probe ${name}`, [error], true], [`Probe ${name}`, warnings, false]);
  for (const { name, error, notes } of events) all.push([`Event ${name}`, [error], true], [`Event ${name}`, notes, false]);
  for (const { name, error, behind_windows: behind } of sinks) {
    all.push([`Sink ${name}`, [error && `${error}${behind ? ` (${count(behind)} windows are waiting)` : ""}`], true]);
  }
  const found = all.flatMap(([subject, texts, isBad]) => texts.filter(Boolean).map((text) => ({ subject, text: String(text), isBad })));
  return found.sort((a, b) => Number(b.isBad) - Number(a.isBad));
}

/** What the config leaves out, though a reader may count on it. @param {Status} status */
function omissions({ cpu, drops, delays, storage, targets }) {
  return [
    drops?.enabled === false && "Drops are not counted (drops.enabled is false).",
    cpu?.enabled === false && "CPU stacks are not sampled (cpu.enabled is false).",
    delays?.enabled === false && "Delays are not read (delays.enabled is false).",
    targets?.filtered && "Stacks are taken only of the targets.",
    storage?.dir === null && "There is no data folder, so a restart loses all of this (storage.dir).",
  ].filter(Boolean).join(" ");
}

/** @param {import("./api.js").Evidence} evidence @param {import("./view.js").Range} range */
function evidenceItem({ text, stack = [], profile }, range) {
  const link = profile ? [" ", html("a", { href: stacksLink(profile.route, range, profile.selector), class: "to-stacks" }, "Flame graph")] : [];
  const frames = stack.length ? [html("pre", {}, [...stack].reverse().join("\n"))] : [];
  return html("li", {}, text, ...link, ...frames);
}

/** @param {Incident} incident @param {number} now */
function card({ id, ongoing, findings: [{ cause, headline, why, fix, evidence, from, until, victim }] }, now) {
  const when = ongoing ? html("b", { class: "bad" }, `since ${clock(from)}, still going on`) : `${span([from, until])}${now > until + 1 ? `, ended ${roughly(now - until)} ago` : ""}`;
  const drops = evidence.findLast(({ profile }) => profile?.route === "drops")?.profile?.selector ?? selectorOf({ class: "loss", netns: victim.netns ?? "" });
  return html("article", { "data-key": id },
    html("p", { class: "quiet" }, html("code", { class: cause === "unknown" ? "" : "cause" }, cause), " · ", when),
    html("h3", {}, html("a", { href: stacksLink("drops", [from, until], drops), class: "to-stacks", title: "Its timeline and stacks" }, headline)),
    html("p", {}, why, " ", html("b", {}, fix)),
    html("details", {}, html("summary", {}, "Evidence"), html("ul", {}, ...evidence.map((own) => evidenceItem(own, [from, until])))),
    html("p", { class: "links" },
      html("a", { href: `explain?from=${from}&until=${until + 0.001}&format=html` }, "Report"),
      html("a", { href: `incidents/${id}.tar.gz` }, "Bundle")));
}

/** @param {Status} status */
function calm({ history, drops }) {
  if (drops?.enabled === false) return html("p", { class: "quiet" }, "Not known, since drops are not counted.");
  if (history.from === null) return html("p", { class: "quiet" }, `None yet. The first window closes within ${duration(history.window_seconds)} of the start.`);
  return html("p", { class: "good" }, `None since ${clock(history.from)}.`);
}

/** @param {Status} status @param {Incident[]} incidents */
export function drawState(status, incidents) {
  const { node, kernel, version, recording, now } = status;
  const found = problems(status);
  const needsAttention = found.some(({ isBad }) => isBad) || incidents.some(({ ongoing }) => ongoing);
  document.title = `${needsAttention ? "⚠ " : ""}${node} · pilotlight`;
  show(byId("node"), [`${node} · Linux ${kernel} · ${recording ? `recorded in ${recording}` : `v${version}`}`]);
  const items = found.map(({ subject, text, isBad }) => html("li", {}, html("b", { class: isBad ? "bad" : "" }, `${subject}: `), text));
  show(byId("problems"), items);
  byId("problems").parentElement?.toggleAttribute("hidden", !items.length);
  show(byId("omissions"), [omissions(status)]);
  const cards = [...incidents].sort((a, b) => Number(b.ongoing) - Number(a.ongoing)).map((incident) => card(incident, now));
  show(byId("incident-count"), [cards.length > 1 ? `${cards.length} are kept, the newest first` : ""]);
  show(byId("incidents"), cards.length ? cards : [calm(status)]);
}
