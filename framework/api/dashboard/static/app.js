// Chooses the view by the address, and keeps it fresh.

import { container } from "./container.js";
import { h, show } from "./dom.js";
import { containers, offers, pool, queue, shares } from "./lists.js";
import { follow, hold } from "./logs.js";
import { nodes, summary } from "./nodes.js";
import { address, nothing } from "./parts.js";

const VIEWS = { nodes, queue, containers, offers, shares, pool, container };
const REFRESH_MS = 2000;
const REST_FACTOR = 20; // It rests so many times as long as an answer took, so it is never a burden.
const LONGEST_REST_MS = 30_000;
const PATIENCE_MS = 15_000;
const TYPING_MS = 200;

const element = (id) => document.getElementById(id);
let [timer, asking, paused] = [0, new AbortController(), false];

function place() {
  const [name, query] = location.hash.slice(1).split("?");
  const known = Object.hasOwn(VIEWS, name) ? name : "nodes";
  return { name: known, view: VIEWS[known], query: Object.fromEntries(new URLSearchParams(query)) };
}

class Unanswered extends Error {}

async function ask(path, stop) {
  const silence = () => Promise.reject(new Unanswered("there is no answer. Is `stower dashboard` still running?"));
  const response = await fetch(path, { signal: AbortSignal.any([stop, AbortSignal.timeout(PATIENCE_MS)]) }).catch(silence);
  const body = await response.json().catch(silence);
  if (!response.ok) throw Object.assign(new Unanswered(body.message), { status: response.status });
  return body;
}

async function refresh() {
  clearTimeout(timer);
  asking.abort();
  const { signal } = (asking = new AbortController());
  const began = performance.now();
  try {
    await draw(place(), signal);
  } catch (error) {
    if (signal.aborted) return;
    complain(error instanceof Unanswered ? `Disconnected: ${error.message}` : `This view cannot be drawn: ${error}`);
    document.body.classList.add("stale");
  }
  const rest = document.body.classList.contains("stale") ? 0 : REST_FACTOR * (performance.now() - began);
  if (!paused && !document.hidden) timer = setTimeout(refresh, Math.min(Math.max(rest, REFRESH_MS), LONGEST_REST_MS));
}

async function draw({ name, view, query }, signal) {
  const whole = await ask("api/summary", signal);
  const found = await ask(view.path(query), signal).catch((error) => {
    if (![400, 403, 404, 501].includes(error.status)) throw error;
    return error;
  });
  const refused = found instanceof Error;
  const tabs = Object.entries(VIEWS).filter(([, each]) => each.offered?.(whole) ?? true);
  const title = (!refused && view.heading?.(found, query)) || view.title;
  document.body.classList.remove("stale");
  document.title = `${title} · Stower`;
  complain(whole.trouble && `Nothing can be started: ${whole.trouble}`);
  show(element("tabs"), tabs.map(([key, each]) => h("a", { href: address(key), "aria-current": key === name && "page" }, each.title)));
  show(element("who"), whole.user, whole.operator && ", operator");
  element("summary").hidden = view === container;
  show(element("summary"), summary(whole));
  show(element("title"), title);
  keepingFocus(() => show(element("view"), refused ? nothing(found.message) : view.draw(found, query, whole)));
  follow(view === container && !refused ? found : null);
}

// Rows move as a list changes. Focus stays with the thing, not with the place.
function keepingFocus(change) {
  const target = document.activeElement.closest("tbody a, .nodes a")?.href;
  change();
  if (!target || document.activeElement.href === target) return;
  const moved = [...element("view").querySelectorAll("a")].find((each) => each.href === target);
  (moved ?? element("title")).focus({ preventScroll: true });
}

function complain(text) {
  element("trouble").hidden = !text;
  show(element("trouble"), text);
}

function arrive() {
  const { view, query } = place();
  Object.assign(element("filter"), { hidden: !view.filter, placeholder: view.filter ?? "", value: query.filter ?? "" });
  return refresh();
}

addEventListener("hashchange", async () => {
  const focused = document.activeElement;
  await arrive();
  scrollTo(0, 0);
  if (!focused.closest("#tabs, input")) element("title").focus();
});
addEventListener("keydown", (event) => {
  const filter = element("filter");
  if (event.key === "/" && !filter.hidden && event.target !== filter) {
    event.preventDefault();
    filter.focus();
  }
});
document.addEventListener("visibilitychange", () => document.hidden || paused || refresh());
element("filter").addEventListener("input", (event) => {
  const { name, query } = place();
  history.replaceState(null, "", address(name, { ...query, page: 0, filter: event.target.value.trim() }));
  clearTimeout(timer);
  timer = setTimeout(refresh, TYPING_MS);
});
element("pause").addEventListener("click", (event) => {
  paused = !paused;
  hold(paused);
  event.target.setAttribute("aria-pressed", paused);
  refresh();
});
arrive();
