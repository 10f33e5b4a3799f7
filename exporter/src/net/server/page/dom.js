// Building elements. Text from outside only ever becomes a text node or an attribute's value.

/** @typedef {Record<string, string | number>} Attributes */

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** An input or a select. @param {string} id */
export const field = (id) => /** @type {HTMLInputElement} */ (byId(id));

/**
 * @template {Element} T
 * @param {T} element
 * @param {Attributes} attributes
 * @param {(Node | string)[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/** @param {string} tag @param {Attributes} attributes @param {(Node | string)[]} children */
export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

/** @param {string} tag @param {Attributes} attributes @param {(Node | string)[]} children */
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Stands where there is nothing to show. @param {string} why */
export const empty = (why) => html("p", { class: "empty" }, why);

/** Shows a notice, or hides it if there is no text. @param {string} id @param {string} text */
export function notify(id, text) {
  show(byId(id), [text]);
  byId(id).hidden = !text;
}

/** @type {WeakMap<Element, () => string[]>} */
const tips = new WeakMap();
/** @type {{x: number, y: number} | null} */
let pointer = null;

/** Shows lines of text beside the pointer while it is over the element.
 * @template {Element} T @param {T} element @param {() => string[]} lines */
export function withTip(element, lines) {
  tips.set(element, lines);
  return element;
}

const underPointer = () => pointer && document.elementFromPoint(pointer.x, pointer.y);

/** Shows the tip of what lies under the pointer now. */
export function drawTip() {
  const [tip, under] = [byId("tip"), underPointer()];
  const lines = under && tips.get(under);
  tip.hidden = !lines;
  if (!pointer || !lines) return;
  tip.replaceChildren(...lines().map((line) => html("div", {}, line)));
  tip.style.left = "0";
  tip.style.left = `${Math.max(0, Math.min(pointer.x + 14, innerWidth - tip.offsetWidth - 24))}px`;
  tip.style.top = `${Math.min(pointer.y + 16, innerHeight - tip.offsetHeight - 8)}px`;
}

/** During a refresh, the card, row or section that is under the pointer. @type {Element | null | undefined} */
let held = null;

/** Makes the page at least so tall that it can be scrolled this far. @param {number} y */
export function allowScroll(y) {
  document.body.style.minHeight = `${y + document.documentElement.clientHeight}px`;
}

/** Scrolls so that what is under the pointer stays there, though `draw` changes the height of what is above.
 * The browser's own anchoring holds only what is at the top of the screen.
 * @param {() => void} draw */
export function keepingPlace(draw) {
  const anchor = (held = underPointer()?.closest("article, tr, section, main > *"));
  const top = () => anchor?.getClientRects()[0]?.top ?? NaN;
  const before = top();
  document.body.style.paddingTop = "";
  draw();
  held = null;
  const shift = top() - before;
  if (Number.isNaN(shift) || Math.abs(shift) < 1) return;
  const wanted = scrollY + shift;
  // Where the page cannot scroll up any further, blank space makes up for it.
  document.body.style.paddingTop = `${Math.max(0, -wanted)}px`;
  allowScroll(wanted);
  scrollTo(scrollX, wanted);
  drawTip();
}

/** @param {{x: number, y: number} | null} place */
function movePointer(place) {
  pointer = place;
  drawTip();
}

addEventListener("pointermove", ({ clientX, clientY }) => movePointer({ x: clientX, y: clientY }));
addEventListener("scroll", drawTip, true);
document.documentElement.addEventListener("pointerleave", () => movePointer(null));

/** @param {Node} old @param {Node} fresh */
function update(old, fresh) {
  if (!(old instanceof HTMLElement || old instanceof SVGElement) || !(fresh instanceof HTMLElement || fresh instanceof SVGElement)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  // Whether something is unfolded is the reader's choice. The page's policy forbids style as an attribute.
  const isOurs = (/** @type {string} */ name) => name !== "open" && name !== "style";
  for (const name of old.getAttributeNames()) if (isOurs(name) && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (isOurs(name) && old.getAttribute(name) !== value) old.setAttribute(name, value);
  if (old.style.cssText !== fresh.style.cssText) old.style.cssText = fresh.style.cssText;
  old.onclick = fresh.onclick;
  const tip = tips.get(fresh);
  if (tip) tips.set(old, tip);
  else tips.delete(old);
  show(old, [...fresh.childNodes]);
}

/** Each node with what identifies it: its `data-key`, or its place among those of its kind. @param {Node[]} nodes */
function keyed(nodes) {
  /** @type {Map<string, number>} */
  const seen = new Map();
  return new Map(nodes.map((node) => {
    const name = `${node.nodeName} ${node instanceof Element ? node.getAttribute("data-key") : ""}`;
    seen.set(name, (seen.get(name) ?? 0) + 1);
    return [`${name} ${seen.get(name)}`, node];
  }));
}

/** The new order, in which a card or row that is held keeps its rank.
 * @param {Map<string, Node>} before @param {Map<string, Node>} after */
function ordered(before, after) {
  const [entries, rank] = [[...after], [...before.values()].findIndex((old) => old === held)];
  const now = rank < 0 ? -1 : entries.findIndex(([key]) => before.get(key) === held);
  if (now >= 0) entries.splice(rank, 0, ...entries.splice(now, 1));
  return entries;
}

/** Gives an element these children. Those that it has already are changed in place, so that a refresh takes
 * nothing from under the pointer, the focus or a selection.
 * @param {Element} area @param {(Node | string)[]} children */
export function show(area, children) {
  const [before, focused] = [keyed([...area.childNodes]), document.activeElement];
  const after = keyed(children.map((child) => (typeof child === "string" ? new Text(child) : child)));
  for (const [key, old] of before) if (!after.has(key)) area.removeChild(old);
  let next = area.firstChild;
  for (const [key, fresh] of ordered(before, after)) {
    const own = before.get(key) ?? fresh;
    if (own !== fresh) update(own, fresh);
    if (own === next) next = next.nextSibling;
    else area.insertBefore(own, next);
  }
  if (focused instanceof HTMLElement && focused.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

/**
 * A table whose cells stack, each under its heading, on a narrow screen.
 * @param {(Node | string)[]} words the headings of the columns of text
 * @param {(Node | string)[]} numbers those of the columns of numbers, which follow
 * @param {[key: string, cells: (Node | string)[]][]} rows
 */
export function table(words, numbers, rows) {
  const headings = [...words, ...numbers];
  const names = headings.map((heading) => (typeof heading === "string" ? heading : (heading.textContent ?? "")));
  /** @type {(tag: string, cells: (Node | string)[]) => HTMLElement[]} */
  const line = (tag, cells) => cells.map((cell, index) => html(tag, { class: index < words.length ? "" : "number", "data-name": names[index] }, cell));
  return html("table", {}, html("tr", {}, ...line("th", headings)), ...rows.map(([key, cells]) => html("tr", { "data-key": key }, ...line("td", cells))));
}
