// The calls of one run or agent, in time. Which one changes only when the operator changes it.

import { FATES, findCalls } from "./calls.js";
import { $, counted, duration, el, keepingStill, moment, setText, sync, tag, visible } from "./dom.js";
import { LOG_TIMEOUT_MS, address, api } from "./session.js";

const REDRAW_MS = 1500;

const section = $("#waterfall");
const list = $(".list", section);
const chooser = $("select", section);
let latestAtFirst = "";
let drawn = { run: "", changed: null, at: 0 };

const label = (scope) => (scope.is_run ? `${scope.agent}, run of ${moment(scope.since)} (${scope.name.slice(0, 8)})` : scope.name);

function drawRow(row) {
  const element = el("button.fall");
  element.addEventListener("click", () => findCalls(row.id));
  return element;
}

function updateRow(element, row, axisMs) {
  const state = JSON.stringify([row, axisMs]);
  if (element.state === state) return;
  element.state = state;
  const isOpen = row.outcome === null && !row.is_listening;
  const length = row.duration_ms ?? (isOpen ? axisMs - row.start_ms : 0);
  const bar = el("span.span", [], { kind: row.fate });
  bar.classList.toggle("open", isOpen);
  bar.classList.toggle("point", row.duration_ms === null && !isOpen);
  bar.style.left = `${(100 * row.start_ms) / axisMs}%`;
  bar.style.width = `${(100 * length) / axisMs}%`;
  bar.style.setProperty("--waiting", `${(100 * (row.first_chunk_ms ?? 0)) / (length || 1)}%`);
  const remark = (row.is_local && "local tool, until its result came back") || (row.held_ms && `held ${duration(row.held_ms)}`);
  const name = el("span.name", [
    el("span", row.name),
    !["ok", "open", "released"].includes(row.fate) && tag(row.fate, FATES[row.fate]),
    remark && row.duration_ms !== null && el("span.muted", remark),
  ]);
  name.style.paddingLeft = `${Math.min(row.depth, 8) * 1.2}em`;
  const untimed = row.is_listening ? "listening" : FATES[row.fate];
  element.title = visible(row.ending);
  element.dataset.depth = row.depth;
  element.replaceChildren(
    ...(row.pause_ms ? [el("span.pause", `${duration(row.pause_ms)} with no call`)] : []),
    name,
    el("span.track", [bar]),
    el("span.took", row.duration_ms === null ? untimed : duration(row.duration_ms)),
  );
}

export async function showWaterfall(scopes) {
  latestAtFirst ||= scopes[0]?.name ?? "";
  const chosen = () => address.get("run") || latestAtFirst;
  const run = chosen();
  const scope = scopes.find((each) => each.name === run);
  if (document.activeElement !== chooser) {
    const offered = scope || !run ? scopes : [{ name: run, since: "z" }, ...scopes];
    const latestFirst = offered.toSorted((a, b) => b.since.localeCompare(a.since));
    const draw = (each) => Object.assign(el("option"), { value: each.name });
    sync(chooser, latestFirst, (each) => each.name, draw, (option, each) => setText(option, label(each)));
    chooser.value = run;
  }
  list.dataset.empty = run ? "No calls of this run have been read." : "No calls yet.";
  const isCurrent = (scope && scope.changed === drawn.changed) || Date.now() - drawn.at < REDRAW_MS;
  if (!run || (run === drawn.run && isCurrent)) return;

  const { rows, axis_ms: axisMs, is_partial: isPartial } = await api("timeline", { run }, { timeout: LOG_TIMEOUT_MS });
  if (run !== chosen()) return;
  drawn = { run, changed: scope?.changed, at: Date.now() };
  keepingStill(() => {
    sync(list, rows, (row) => row.id, drawRow, (element, row) => updateRow(element, row, axisMs));
    const calls = isPartial ? `the latest and slowest ${rows.length.toLocaleString()}` : counted(rows.length, "call");
    setText($(".count", section), `${calls} in ${duration(axisMs)}`);
  });
}

chooser.addEventListener("change", () => {
  address.set({ run: chooser.value });
  dispatchEvent(new Event("viewchange"));
});
