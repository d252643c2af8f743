// Every node as a picture of how it is packed, and the sums over all of them.

import { h } from "./dom.js";
import { address, badge, bar, colour, describe, nothing, pager, userName } from "./parts.js";
import { RESOURCES, bytes, number, plural } from "./words.js";

export function summary({ nodes, containers, total, used, operator }) {
  const tile = (name, value, below) =>
    h("div", { class: "tile" }, h("span", { class: "quiet" }, name), h("strong", {}, value), below);
  const troubled = Object.entries(nodes).filter(([state]) => state !== "ready");
  const waiting = (containers.queued ?? 0) + (containers.launching ?? 0);
  return [
    tile(
      "Nodes",
      `${number(nodes.ready ?? 0)} ready`,
      h("span", {}, troubled.map(([state, count]) => [h("a", { href: address("nodes", { filter: state }) }, `${number(count)} ${state}`), " "])),
    ),
    tile(
      operator ? "Containers" : "Your containers",
      `${number(containers.running ?? 0)} running`,
      waiting > 0 && h("a", { href: address("queue") }, `${number(waiting)} waiting`),
    ),
    RESOURCES.filter(({ key }) => total[key]).map(({ key, name, show }) =>
      tile(
        name,
        [show(used[key]), h("span", { class: "quiet" }, ` of ${show(total[key])}`)],
        bar(total[key], [{ amount: used[key], class: "colour-0" }], `${Math.round((100 * used[key]) / total[key])}% used`),
      ),
    ),
  ];
}

export const nodes = {
  title: "Nodes",
  filter: "Name, state, site or label",
  path: (query) => `api/nodes?${new URLSearchParams(query)}`,
  draw(found, query, { has_pool, driver }) {
    if (!found.total) {
      const way = has_pool ? "The pool buys one when a container waits." : [h("code", {}, "stower executor"), " adds one."];
      return query.filter ? nothing("No node matches.") : nothing("No node has joined yet. ", driver === "native" && way);
    }
    const users = [...new Set(found.rows.flatMap((node) => node.parts.map((part) => part.user)))].sort();
    return [
      found.total > found.size && map(found, query),
      h("p", { class: "legend" }, users.map(userName), h("span", { class: "user" }, h("i", { class: "rest" }), "all else")),
      h("ul", { class: "nodes" }, found.rows.map(card)),
      pager("nodes", query, found),
    ];
  },
};

// A block for each page, and in it a stripe for each node. A click goes there; keys use the pager.
function map(found, query) {
  const blocks = [];
  for (let at = 0; at < found.map.length; at += found.size) {
    const page = at / found.size + 1;
    const stops = [...found.map.slice(at, at + found.size).padEnd(found.size, " ")].map((digit, index) => {
      const shade = { "!": "var(--bad)", " ": "transparent" }[digit] ?? `var(--full-${digit})`;
      return `${shade} 0 ${(100 * (index + 1)) / found.size}%`;
    });
    blocks.push(
      h("a", {
        href: address("nodes", { ...query, page }),
        tabindex: -1,
        class: page === found.page && "here",
        style: { "background-image": `linear-gradient(to right, ${stops})` },
      }),
    );
  }
  return h("div", { class: "map", role: "img", "aria-label": `How full each of ${number(found.total)} nodes is` }, blocks);
}

function card(node) {
  const lines = RESOURCES.filter(({ key }) => node.total[key]).map(({ key, name, show }) => {
    const parts = node.parts.map((part) => ({
      amount: part[key],
      class: colour(part.user),
      title: describe(part),
      href: address("container", { id: part.id }),
    }));
    const rest = node.used[key] - parts.reduce((sum, part) => sum + part.amount, 0);
    const words = `${show(node.used[key])} / ${show(node.total[key])}`;
    return [
      h("span", { class: "quiet" }, name),
      bar(node.total[key], [...parts, { amount: rest, class: "rest", title: "All else" }], `${name}: ${words}`),
      h("span", { class: "amount" }, words),
    ];
  });
  const labels = Object.entries(node.labels).map((pair) => pair.join("="));
  const notes = [
    node.others > 0 && `${number(node.others)} not ours`,
    node.overuse > 0 && `${bytes(node.overuse)} in use beyond bookings`,
    node.disk.free !== null && `${bytes(node.disk.free)} of disk free`,
    node.site && `site ${node.site}`,
    ...labels,
  ];
  return h(
    "li",
    { class: `card ${node.state}` },
    h("div", { class: "heading" }, h("h2", {}, node.name), badge(node.state)),
    h("div", { class: "lines" }, lines),
    node.note && h("p", { class: "note" }, node.note),
    h(
      "p",
      { class: "quiet one-line", title: labels.join("\n") },
      h("a", { href: address("containers", { node: node.name }) }, plural(node.containers, "container")),
      notes.filter(Boolean).map((text) => ` · ${text}`),
    ),
  );
}
