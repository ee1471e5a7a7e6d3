// Polls the console, and keeps each section in step with it. The page claims only what the last poll gave.

import { approvalsUnknown, showApprovals, shownHolds } from "./approvals.js";
import { callsUnknown, findCalls, showCalls, showFilters } from "./calls.js";
import { $, clock, el, keepingStill, setText, sync } from "./dom.js";
import { peersUnknown, showPeers } from "./peers.js";
import { Problem, api, signIn, takeTokenFromAddress } from "./session.js";
import { showTools, toolsUnknown } from "./tools.js";
import { showWaterfall } from "./waterfall.js";

const POLL_MS = 700;
const TOOLS_POLL_MS = 3000;

let state = null; // null while the console does not answer, or does not let us in
let answeredAt = null;

/** Runs `work` for ever, one at a time. Calling what it returns cuts the pause short. */
function poll(work, pauseMs) {
  let wake = () => {};
  (async () => {
    for (;;) {
      const woken = new Promise((resolve) => (wake = resolve));
      await work().catch(reportError);
      await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, pauseMs))]);
    }
  })();
  return () => wake();
}

function showStatus(status, warnings) {
  setText($("#status"), status);
  $("#status").dataset.kind = document.body.dataset.status = status;
  sync($("#warnings"), warnings, String, (text) => el("p.warning", text));
}

function explain(problem) {
  if (problem.status === 401) {
    const refused = "This token is not accepted. A guard prints a new one each time that it starts.";
    const advice = "Open the address that the guard printed, token included, or sign in below.";
    return ["signed out", sessionStorage.getItem("token") ? `${refused} ${advice}` : advice];
  }
  if (problem.status) return ["refused", problem.message];
  const since = answeredAt ? ` What is shown is from ${clock(answeredAt)}.` : "";
  if (problem.message === "timeout") {
    return ["no answer", `The guard does not answer: it may be frozen or overloaded.${since} This page keeps trying.`];
  }
  return ["offline", `The guard cannot be reached, and may have stopped.${since} To read its log, run: npamp-guard console`];
}

async function refreshState() {
  const wasKnown = state !== null;
  try {
    state = await api("state", { shown: shownHolds() });
  } catch (problem) {
    state = null;
    const [status, advice] = explain(problem);
    showStatus(status, [advice]);
    $("#sign-in").hidden = problem.status !== 401;
    setText($("#operator"), "");
    const why = problem.status === 401 ? "Not known until you sign in." : "Not known while the guard does not answer.";
    keepingStill(() => [approvalsUnknown, callsUnknown, toolsUnknown, peersUnknown].forEach((tell) => tell(why)));
    return;
  }
  answeredAt = Date.now();
  const { name, may_answer: mayAnswer } = state.operator;
  showStatus(state.is_guard ? "live" : "following the log", state.warnings);
  setText($("#operator"), mayAnswer ? name : "view only");
  $("#sign-in").hidden = mayAnswer || name.endsWith("(front proxy)");
  keepingStill(() => {
    showApprovals(state, findCalls);
    showPeers(state);
  });
  if (!wasKnown) [wakeLog, wakeTools].forEach((wake) => wake());
}

/** A section that cannot be fetched says so itself; a guard that does not answer is `refreshState`'s news. */
function section(refresh, unknown) {
  return async () => {
    try {
      if (state !== null && !document.hidden) await refresh();
    } catch (problem) {
      if (!(problem instanceof Problem)) throw problem;
      if (problem.status) unknown(problem.message);
    }
  };
}

async function refreshTools() {
  if (state.waiting_unknown) return toolsUnknown("Not known without the guard's state.");
  const tools = await api("tools");
  if (state !== null) keepingStill(() => showTools(tools, state.operator.may_answer));
}

function followAddress() {
  takeTokenFromAddress();
  showFilters();
  wakeLog();
}

takeTokenFromAddress();
showFilters();
const wakeLog = poll(section(async () => showWaterfall(await showCalls()), callsUnknown), POLL_MS);
const wakeTools = poll(section(refreshTools, toolsUnknown), TOOLS_POLL_MS);
const wakeState = poll(refreshState, POLL_MS);

addEventListener("hashchange", followAddress);
addEventListener("viewchange", followAddress);
addEventListener("visibilitychange", () => [wakeState, wakeLog].forEach((wake) => wake()));
$("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(event.target.token.value);
  event.target.reset();
  wakeState();
});
