// Data in, elements out. Traffic reaches the page only through `el`, and so only as text.

const INVISIBLE = /(?!\n)[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu;
const spelt = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;

/** `el("span.a.b", "text")`, or `el("div", [children])`, where a false child is left out. */
export function el(selector, content = []) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (Array.isArray(content)) element.append(...content.filter((child) => child instanceof Node));
  else element.textContent = String(content).replace(INVISIBLE, spelt);
  return element;
}

function tag(kind, text = kind) {
  const element = el("span.tag", text);
  element.dataset.kind = kind;
  return element;
}

function button(selector, label, onClick) {
  const element = el(selector, label);
  element.addEventListener("click", onClick);
  return element;
}

function facts(entries) {
  const given = Object.entries(entries).filter(([, value]) => value);
  return el("dl", given.flatMap(([name, value]) => [el("dt", name), el("dd", value)]));
}

export function duration(ms) {
  return ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`;
}

export function heldCall(call, answer) {
  return el("article.held", [
    el("div.title", [
      el("strong", call.tool ?? call.method),
      tag(call.effect),
      el("span.left"),
      button("button.deny", "Deny", () => answer("deny")),
      button("button.approve", "Approve", () => answer("approve")),
    ]),
    el("div.halves", [
      facts({
        Agent: `${call.agent}, asked by the ${call.origin}`,
        Server: call.server || "(runs in the app)",
        Rule: call.rule,
        Why: call.reason,
      }),
      el("pre", call.arguments),
    ]),
    call.omitted && el("p.warning", `${call.omitted} more characters of the arguments are not shown.`),
  ]);
}

export function decidedCall({ decision, outcome }) {
  const verdict = decision.decision === "require_approval" && decision.enforced ? "held" : decision.decision;
  const ended = outcome && `${outcome.outcome.replaceAll("_", " ")} · ${duration(outcome.duration_ms)}`;
  const name = el("span", [el("span.muted", `${decision.protocol} `), el("b", decision.tool ?? decision.method)]);
  return el("details", [
    el("summary.call", [
      el("span.muted", new Date(decision.time).toLocaleTimeString([], { hourCycle: "h23" })),
      el("span.muted", decision.side),
      el("span", decision.agent),
      name,
      el("span", [tag(decision.effect)]),
      el("span", [tag(decision.decision, verdict), el("span.muted", ` ${decision.rule}`)]),
      el("span.muted", ended ?? "in flight"),
    ]),
    facts({
      Rule: decision.rule,
      Why: decision.reason,
      Remedy: decision.remedy,
      "Answered by": decision.approver,
      URL: decision.url,
      "Asked by": decision.origin,
      Error: outcome?.error,
      Trace: decision.trace_id,
    }),
  ]);
}

export function waterfallRow(row, totalMs) {
  const length = row.duration_ms ?? totalMs - row.start_ms;
  const bar = el("span.span");
  bar.dataset.kind = row.decision;
  bar.classList.toggle("open", row.duration_ms === null);
  bar.style.left = `${(100 * row.start_ms) / totalMs}%`;
  bar.style.width = `${(100 * length) / totalMs}%`;
  if (row.first_chunk_ms) bar.title = `First chunk after ${duration(row.first_chunk_ms)}`;
  const name = el("span", [el("span", row.name), el("span.muted", ` ${row.side}`)]);
  name.style.paddingLeft = `${Math.min(row.depth, 8)}em`;
  const took = row.duration_ms === null ? "in flight" : duration(row.duration_ms);
  return el("div.fall", [name, el("span.track", [bar]), el("span.muted", took)]);
}

export function listedTool(tool, accept) {
  const line = (text) => {
    const element = el("span", `${text}\n`);
    element.dataset.mark = text[0];
    return element;
  };
  return el("div.tool", [
    el("div.title", [el("b", tool.name), tool.basis !== "hints" && tag(tool.basis), tag(tool.effect)]),
    tool.change && el("pre.difference", tool.difference.map(line)),
    tool.change && button("button", "Accept this change", accept),
  ]);
}

export function peer(status) {
  const counters = Object.entries(status.counters).filter(([, count]) => count);
  return el("div.peer", [
    el("div.title", [el("b", status.name), tag(status.connected ? "connected" : "down")]),
    facts({
      Role: `${status.kind} peer of this ${status.side}`,
      Address: status.address,
      Key: `${status.key.slice(0, 24)}…`,
      Link: status.connected && `${status.alpn}, ${status.open_exchanges} open`,
      Counts: counters.map(([name, count]) => `${name.replaceAll("_", " ")} ${count}`).join(", "),
      Error: !status.connected && status.last_error,
    }),
  ]);
}
