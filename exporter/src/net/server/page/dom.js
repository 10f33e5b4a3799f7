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
  byId(id).textContent = text;
  byId(id).hidden = !text;
}

export function hideTip() {
  byId("tip").hidden = true;
}

/** Shows lines of text beside the pointer while it is over the element.
 * @param {HTMLElement | SVGElement} element @param {() => string[]} lines */
export function withTip(element, lines) {
  element.onpointerleave = hideTip;
  element.onpointermove = ({ clientX, clientY }) => {
    const tip = byId("tip");
    tip.replaceChildren(...lines().map((line) => html("div", {}, line)));
    tip.hidden = false;
    tip.style.left = "0";
    tip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - tip.offsetWidth - 24))}px`;
    tip.style.top = `${Math.min(clientY + 16, innerHeight - tip.offsetHeight - 8)}px`;
  };
  return element;
}
