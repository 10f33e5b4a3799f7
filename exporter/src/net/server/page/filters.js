// Label selectors, as the page writes and carries them.

const CONDITION = /(\w+)\s*(=~|!~|!=|=)\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`)/g;
/** The labels that only some kinds of profile have, or that mean something else in each. */
const OF_ONE_KIND = /^(probe|duration_le|reason|class|direction|stage|interface|netns|function|protocol|port|overflow|state|idle|event|context|arg_.*|field_.*)$/;
const OF_THREADS = /^(pid|tid)$/;
/** Idle threads would bury the other waits. */
const WITHOUT_IDLE = 'idle!="true"';

/** The selector for these values. An empty one says that the label is absent. @param {Record<string, string>} labels */
export const selectorOf = (labels) => `{${Object.entries(labels).map(([name, value]) => `${name}=${JSON.stringify(value)}`).join(", ")}}`;

/** What is left of a selector for another kind of profile: the conditions that say whose the stacks are.
 * @param {string} selector @param {string} type */
export function carriedTo(selector, type) {
  const hasThreads = type === "profile" || type === "offcpu";
  const conditions = [...selector.matchAll(CONDITION)].filter(([, name]) => !OF_ONE_KIND.test(name) && (hasThreads || !OF_THREADS.test(name)));
  const kept = conditions.map(([condition]) => condition);
  if (type === "offcpu" && !kept.length) kept.push(WITHOUT_IDLE);
  return kept.length ? `{${kept.join(", ")}}` : "";
}
