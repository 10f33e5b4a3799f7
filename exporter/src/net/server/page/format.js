// Numbers and times for people.

const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compact = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });

/** @param {number} value */
export const count = (value) => (value < 100 ? threeDigits : value < 1e5 ? whole : compact).format(value);

/** @param {number} busy CPU seconds in a second */
export const cpus = (busy) => `${threeDigits.format(busy)} CPUs`;

/** @param {number} share from 0 to 1 */
export const percent = (share) => `${threeDigits.format(share * 100)}%`;

/** @type {[number, string][]} */
const UNITS = [[3600, "h"], [60, "min"], [1, "s"], [1e-3, "ms"], [1e-6, "µs"]];

/** @param {number} seconds */
export function duration(seconds) {
  const [size, unit] = UNITS.find(([size]) => seconds >= size) ?? [1e-9, "ns"];
  return seconds === 0 ? "0" : `${threeDigits.format(seconds / size)} ${unit}`;
}

/** In one whole unit. @param {number} seconds at least 1 */
export function roughly(seconds) {
  const [size, unit] = UNITS.find(([size]) => seconds >= 2 * size && size >= 1) ?? [1, "s"];
  return `${Math.round(seconds / size)} ${unit}`;
}

/** The time of day, after the date if that is not today's. @param {number} unixSeconds */
export function clock(unixSeconds) {
  const date = new Date(unixSeconds * 1000);
  const time = date.toLocaleTimeString("en-GB");
  const day = date.toLocaleDateString("en-GB", { day: "numeric", month: "short" });
  return date.toDateString() === new Date().toDateString() ? time : `${day} ${time}`;
}

/** @param {import("./view.js").Range} range */
export function span([from, until]) {
  const isOneDay = new Date(from * 1000).toDateString() === new Date(until * 1000).toDateString();
  return `${clock(from)} – ${isOneDay ? clock(until).split(" ").at(-1) : clock(until)}`;
}
