// Follows one container's output.

import { h } from "./dom.js";

const TAIL_LINES = 500;
const MOST_CHARACTERS = 200_000;
const PAUSE_MS = 100; // Between reads, so that a flood waits on the node instead of in this tab.
const HEADER = 8;
const [STDOUT, STDERR, SYSTEM_ERROR] = [1, 2, 3];
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)|[ -/]*[0-~])/g;
const UNFINISHED_ESCAPE = /\x1b(\[[0-?]*[ -/]*|\][^\x07\x1b\n]*\x1b?|[ -/]*)$/;
const LONGEST_ESCAPE = 500;

const section = document.getElementById("logs");
const output = document.getElementById("output");
let current = null;
let held = false;

export function hold(paused) {
  held = paused;
}

// With null it stops. It begins anew for each run, and after a stream has broken.
export function follow(container) {
  const key = container && `${container.id} ${container.started_at}`;
  section.hidden = !container;
  if (current && current.key === key && !current.broken) return;
  current?.stop.abort();
  if (current?.key !== key) output.replaceChildren();
  current = null;
  if (!container) return;
  const own = (current = { key, stop: new AbortController(), characters: 0, returned: false });
  if (!container.started_at) return output.replaceChildren(h("span", { class: "quiet" }, "It has not run yet."));
  read(container, own).catch((error) => {
    if (own !== current) return;
    own.broken = !error.lasting;
    output.querySelector(".note")?.remove();
    output.append(h("div", { class: "note" }, error.message));
  });
}

async function read({ id, tty }, own) {
  const path = `../containers/${id}/logs?stdout=1&stderr=1&follow=1&tail=${TAIL_LINES}`;
  const response = await fetch(path, { signal: own.stop.signal });
  if (!response.ok) throw Object.assign(new Error((await response.json()).message), { lasting: response.status < 500 });
  output.replaceChildren();
  const reader = response.body.getReader();
  const pieces = tty ? (data) => [[STDOUT, data]] : unframer();
  const decoders = { [STDOUT]: plainText(), [STDERR]: plainText() };
  for (let next; !(next = await reader.read()).done && own === current; ) {
    // A stream that reports a failure also breaks off, and `follow` shows that.
    const shown = [...pieces(next.value)].filter(([stream]) => stream !== SYSTEM_ERROR);
    append(own, shown.map(([stream, data]) => [stream, decoders[stream](data)]));
    do await new Promise((resume) => setTimeout(resume, PAUSE_MS));
    while (held && own === current);
  }
  if (own === current) append(own, [STDOUT, STDERR].map((stream) => [stream, decoders[stream]()]));
}

// Docker puts a stream's number and a length before each piece. Chunks may end anywhere.
function unframer() {
  let [header, stream, left] = [[], STDOUT, 0];
  return function* (data) {
    for (let at = 0; at < data.length; ) {
      if (left) {
        const piece = data.subarray(at, at + left);
        [at, left] = [at + piece.length, left - piece.length];
        yield [stream, piece];
      } else if (header.push(data[at++]) === HEADER) {
        stream = header[0] === STDERR ? STDERR : STDOUT;
        left = new DataView(new Uint8Array(header).buffer).getUint32(4);
        header = [];
      }
    }
  };
}

// Bytes as text without escapes. A character or an escape that is cut off waits for its rest,
// or for a call without data, which says that none will come.
function plainText() {
  const decoder = new TextDecoder();
  let rest = "";
  return (data) => {
    const text = rest + decoder.decode(data, { stream: Boolean(data) });
    rest = (data && text.slice(-LONGEST_ESCAPE).match(UNFINISHED_ESCAPE)?.[0]) ?? "";
    return text.slice(0, text.length - rest.length).replace(ESCAPES, "");
  };
}

// After a carriage return, as a progress bar writes, a line begins anew.
function overwrite(own, fresh) {
  const whole = ((own.returned ? "\r" : "") + fresh).replace(/\r+/g, "\r").replace(/\r(?=\n|$)/g, "");
  own.returned = fresh.endsWith("\r");
  const lines = whole.split("\n");
  while (lines[0].includes("\r") && output.lastChild) {
    const before = output.lastChild.textContent;
    const kept = before.slice(0, before.lastIndexOf("\n") + 1);
    own.characters -= before.length - kept.length;
    output.lastChild.textContent = kept;
    if (kept) break;
    output.lastChild.remove();
  }
  return lines.map((line) => line.slice(line.lastIndexOf("\r") + 1)).join("\n");
}

function append(own, texts) {
  const atEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 30;
  const runs = [];
  for (const [stream, text] of texts.filter(([, text]) => text)) {
    if (runs.at(-1)?.[0] === stream) runs.at(-1)[1] += text;
    else runs.push([stream, text]);
  }
  for (const [stream, whole] of runs) {
    const text = overwrite(own, whole.slice(-MOST_CHARACTERS));
    own.characters += text.length;
    if (text) output.append(h("span", { class: stream === STDERR && "stderr" }, text));
  }
  while (own.characters > MOST_CHARACTERS && output.childNodes.length > 1) {
    own.characters -= output.firstChild.textContent.length;
    output.firstChild.remove();
  }
  if (atEnd) output.scrollTop = output.scrollHeight;
}
