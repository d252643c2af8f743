// What several views are made of.

import { h } from "./dom.js";
import { number, room } from "./words.js";

const COLOURS = 6;
const TONES = {
  good: ["ready", "running", "busy"],
  bad: ["unreachable", "overcommitted", "degraded", "disk-pressure", "failed", "silent"],
  waiting: ["queued", "launching", "restarting", "draining", "closed", "booting"],
};

export const address = (view, query = {}) =>
  `#${view}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`;
export const containerLink = ({ id, name }) => h("a", { href: address("container", { id }) }, name);
export const nodeLink = (name) => name && h("a", { href: address("nodes", { filter: name }) }, name);
export const nothing = (...words) => h("p", { class: "nothing" }, words);

export function badge(state) {
  const tone = Object.keys(TONES).find((each) => TONES[each].includes(state));
  return h("span", { class: `badge ${tone ?? ""}` }, state);
}

// Users get colours in the order in which they are first shown, and keep them in every view.
const users = new Map();

export function colour(user) {
  if (!users.has(user)) users.set(user, users.size % COLOURS);
  return `colour-${users.get(user)}`;
}

export const userName = (user) => h("span", { class: "user" }, h("i", { class: colour(user) }), user);

// Each part has an amount and a class, and may have a title and a link.
export function bar(total, parts, label) {
  const whole = Math.max(total, parts.reduce((sum, part) => sum + part.amount, 0));
  const slivers = new Map(); // Too thin to tell apart, so those of one colour are drawn as one.
  for (const part of parts.filter(({ amount }) => amount < whole / 100)) {
    slivers.set(part.class, (slivers.get(part.class) ?? 0) + part.amount);
  }
  const pieces = parts
    .filter(({ amount }) => amount >= whole / 100)
    .concat([...slivers].map(([name, amount]) => ({ amount, class: `${name} slivers` })))
    .filter((part) => part.amount > whole / 1e6)
    .map(({ amount, href, ...rest }) =>
      h(href ? "a" : "span", { ...rest, href, tabindex: href && -1, style: { width: `${(100 * amount) / whole}%` } }),
    );
  return h("div", { class: "bar", role: "img", "aria-label": label }, pieces);
}

export const describe = (part) => `${part.name}: ${room(part)}`;

export function table(columns, rows) {
  const names = Object.keys(columns);
  const row = (each) => h("tr", {}, names.map((name) => h("td", { "data-name": name }, columns[name](each))));
  return h(
    "table",
    {},
    h("thead", {}, h("tr", {}, names.map((name) => h("th", { scope: "col" }, name)))),
    h("tbody", {}, rows.map(row)),
  );
}

export function pager(view, query, { page, size, total }) {
  const last = Math.ceil(total / size);
  if (last < 2) return null;
  const step = (words, to) =>
    h("a", { href: address(view, { ...query, page: Math.min(Math.max(to, 1), last) }), "aria-disabled": String(to < 1 || to > last || to === page) }, words);
  const shown = `${number((page - 1) * size + 1)} to ${number(Math.min(page * size, total))} of ${number(total)}`;
  return h(
    "nav",
    { class: "pager", "aria-label": "Pages" },
    [step("First", 1), step("Previous", page - 1), h("span", {}, shown), step("Next", page + 1), step("Last", last)],
  );
}
