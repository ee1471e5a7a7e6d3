// Polls the guard, and keeps each section of the page in step with it.

import { decidedCall, duration, el, heldCall, listedTool, peer, waterfallRow } from "/views.js";

const POLL_MS = 700;
const POLLS_PER_INVENTORY = 5;
const CALLS_KEPT = 2000;
const CALLS_SHOWN = 200;
const SETTLE_MS = 500;
const NOTICE_MS = 6000;

const $ = (selector) => document.querySelector(selector);
const calls = new Map(); // by span, oldest first
let cursor = 0;
let warnings = [];
let notice = "";
let runWasChosen = false;
let settling;

function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) sessionStorage.setItem("token", token);
  history.replaceState(null, "", "/"); // out of the address bar, and so out of screenshots
}

async function api(path, method = "GET") {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}` };
  const response = await fetch(`/api/${path}`, { method, headers }).catch(() => {
    throw new Error("The guard does not answer.");
  });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  return body;
}

async function act(path) {
  try {
    await api(path, "POST");
  } catch (error) {
    notice = error.message;
    setTimeout(() => (notice = ""), NOTICE_MS);
    showWarnings();
  }
}

/** Redraw only the entries that changed, so that focus and selection survive. True if any did. */
function sync(list, items, keyOf, draw) {
  const drawn = new Map([...list.children].map((child) => [child.dataset.key, child]));
  const wanted = items.map((item) => {
    const key = keyOf(item);
    const element = drawn.get(key) ?? draw(item);
    drawn.delete(key);
    element.dataset.key = key;
    return element;
  });
  let changed = drawn.size > 0;
  for (const stale of drawn.values()) stale.remove();
  wanted.forEach((element, index) => {
    if (list.children[index] === element) return;
    list.insertBefore(element, list.children[index] ?? null);
    changed = true;
  });
  return changed;
}

function showCount(section, shown, total) {
  $(`${section} .count`).textContent = shown < total ? `${shown} of ${total}` : total || "";
}

/** When entries move, a click meant for one must not land on the next. */
function pauseButtons() {
  const pause = (paused) => document.querySelectorAll("button").forEach((each) => (each.disabled = paused));
  pause(true);
  clearTimeout(settling);
  settling = setTimeout(() => pause(false), SETTLE_MS);
}

function showWarnings() {
  const texts = [...warnings, notice].filter(Boolean);
  if (sync($("#warnings"), texts, String, (text) => el("p.warning", text))) pauseButtons();
}

function showWaiting({ waiting, waiting_count: count, time }) {
  const list = $("#approvals .list");
  const draw = (call) => heldCall(call, (answer) => act(`approvals/${call.id}/${answer}`));
  const before = [...list.children];
  const onlyAppended = () => before.every((element, index) => list.children[index] === element);
  if (sync(list, waiting, (call) => call.id, draw) && !onlyAppended()) pauseButtons();
  waiting.forEach((call, index) => {
    const left = Math.max(0, Math.round(call.deadline - time));
    list.children[index].querySelector(".left").textContent = `${left} s left`;
  });
  showCount("#approvals", waiting.length, count);
  document.title = count ? `(${count}) npamp-guard` : "npamp-guard";
}

function remember(records) {
  for (const record of records) {
    const span = record.trace_id + record.span_id;
    if (record.kind === "decision") calls.set(span, { decision: record });
    else if (calls.has(span)) calls.get(span).outcome = record;
  }
  for (const span of [...calls.keys()].slice(0, -CALLS_KEPT)) calls.delete(span);
}

function showDecisions() {
  const filter = (name) => $(`#decisions [name=${name}]`).value.toLowerCase();
  const exact = ["decision", "effect", "side"].map((name) => [name, filter(name)]).filter(([, value]) => value);
  const text = filter("text");
  const matches = ({ decision: d }) =>
    exact.every(([name, value]) => d[name] === value) &&
    [d.agent, d.protocol, d.method, d.tool, d.rule, d.url].join(" ").toLowerCase().includes(text);
  const shown = [...calls.values()].filter(matches).slice(-CALLS_SHOWN).reverse();
  sync($("#decisions .list"), shown, (call) => `${call.decision.seq} ${call.outcome?.seq}`, decidedCall);
  showCount("#decisions", shown.length, calls.size);
}

async function showWaterfall() {
  const chooser = $("#waterfall select");
  const latestFirst = [...calls.values()].reverse().map(({ decision }) => decision.run || decision.session);
  const runs = [...new Set(latestFirst)];
  const chosen = runWasChosen && runs.includes(chooser.value) ? chooser.value : runs[0];
  sync(chooser, runs.sort(), String, (run) => Object.assign(el("option", run || "(unnamed)"), { value: run }));
  chooser.value = chosen;
  if (chosen === undefined) return;
  const rows = await api(`waterfall?${new URLSearchParams({ run: chosen })}`);
  const total = Math.max(1, ...rows.map((row) => row.start_ms + (row.duration_ms ?? 0)));
  $("#waterfall .list").replaceChildren(...rows.map((row) => waterfallRow(row, total)));
  $("#waterfall .count").textContent = duration(total);
}

async function showTools() {
  const { tools, count } = await api("tools");
  // A server's address heads each run of its tools.
  const entries = tools.flatMap((tool, index) =>
    tool.server === tools[index - 1]?.server ? [tool] : [{ heading: tool.server, above: tool.name }, tool],
  );
  const accept = (tool) => act(`tools/${tool.change}/accept`).then(showTools);
  const draw = (entry) => ("heading" in entry ? el("h3", entry.heading) : listedTool(entry, () => accept(entry)));
  if (sync($("#tools .list"), entries, JSON.stringify, draw)) pauseButtons();
  showCount("#tools", tools.length, count);
}

async function poll(round) {
  try {
    const now = await api(`now?after=${cursor}`);
    ({ cursor, warnings } = now);
    showWaiting(now);
    sync($("#peers .list"), now.peers, (status) => JSON.stringify(status), peer);
    showCount("#peers", now.peers.length, now.peers.length);
    if (now.records.length) {
      remember(now.records);
      showDecisions();
      await showWaterfall();
    }
    if (round % POLLS_PER_INVENTORY === 0 && !document.hidden) await showTools();
    $("#status").textContent = $("#status").dataset.kind = "live";
  } catch (error) {
    warnings = [error.message];
    $("#status").textContent = $("#status").dataset.kind = "offline";
  }
  showWarnings();
  setTimeout(poll, POLL_MS, round + 1);
}

takeToken();
addEventListener("hashchange", () => location.reload()); // a restarted guard's address was pasted in
$("#decisions .bar").addEventListener("input", showDecisions);
$("#waterfall select").addEventListener("change", () => {
  runWasChosen = true;
  showWaterfall();
});
poll(0);
