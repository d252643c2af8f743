// One container's story.

import { h } from "./dom.js";
import { badge, nodeLink, userName } from "./parts.js";
import { moment, number, room } from "./words.js";

const MOST_LABELS = 3;

export const container = {
  title: "Container",
  offered: () => false,
  heading: (found) => found.name,
  path: ({ id }) => `api/containers/${encodeURIComponent(id)}`,
  draw(found) {
    const { why } = found;
    const facts = {
      Status: [badge(found.phase), " ", found.phase !== "queued" && found.status],
      User: userName(found.user),
      Image: found.image,
      Command: found.command && h("code", {}, found.command),
      Needs: room(found.needs),
      Node: nodeLink(found.node),
      Priority: found.priority,
      Restarts: found.restarts,
      Id: h("code", {}, found.id.slice(0, 12)),
    };
    const labels = Object.entries(found.labels).map((pair) => h("div", {}, h("code", {}, pair.join("="))));
    const folded = h("details", {}, h("summary", {}, `${labels.length} labels`), labels);
    const rows = Object.entries({ ...facts, Labels: labels.length > MOST_LABELS ? folded : labels.length && labels }).filter(([, value]) => value);
    const list = (title, items) => items.length > 0 && [h("h3", {}, title), h("ul", {}, items.map((each) => h("li", {}, each)))];
    const unnamed = why.position - 1 - why.ahead.length;
    const question = { queued: "Why it waits", running: `Why it is on ${found.node}`, exited: "How it ended" };
    return h(
      "div",
      { class: "story" },
      h("dl", { class: "card" }, rows.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)])),
      h(
        "section",
        { class: "card" },
        h("h2", {}, question[why.state] ?? "Where it stands"),
        h("p", {}, why.reason),
        why.position > 0 && h("p", {}, `Place ${number(why.position)} of ${number(why.queue_length)} in the queue.`),
        why.notes.map((note) => h("p", {}, note)),
        list("Ahead of it", [...why.ahead.map((each) => `${each.name} (${each.because})`), ...(unnamed > 0 ? [`and ${number(unnamed)} more`] : [])]),
        list("What would help", why.help),
      ),
      h(
        "section",
        { class: "card" },
        h("h2", {}, "So far"),
        h("dl", {}, found.events.map(({ at, what }) => [h("dt", {}, moment(new Date(1000 * at))), h("dd", {}, what)])),
      ),
    );
  },
};
