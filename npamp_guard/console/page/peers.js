import { findCalls } from "./calls.js";
import { $, button, el, facts, moment, setText, sync, tag } from "./dom.js";

const list = $("#peers .list");

function update(element, peer) {
  if (element.state === JSON.stringify(peer)) return;
  element.state = JSON.stringify(peer);
  const counters = Object.entries(peer.counters).filter(([, count]) => count);
  element.replaceChildren(
    el("div.title", [el("b", peer.name), tag(peer.connected ? "connected" : "down")]),
    facts({
      Lost: peer.lost_at && `${moment(peer.lost_at * 1000)}: ${peer.lost_because}`,
      [peer.lost_at ? "Back" : "Since"]: peer.connected && peer.connected_at && moment(peer.connected_at * 1000),
      "Last try": !peer.connected && peer.last_error !== peer.lost_because && peer.last_error,
      Role: `${peer.kind} peer of this ${peer.side}`,
      Address: peer.address,
      Key: peer.key,
      Link: peer.connected && `${peer.alpn}, ${peer.open_exchanges} open`,
      Counts: counters.map(([name, count]) => `${name.replaceAll("_", " ")} ${count}`).join(", "),
    }),
  );
}

export function showPeers({ peers, is_guard: isGuard }) {
  sync(list, peers, (peer) => `${peer.side} ${peer.key} ${peer.address}`, () => el("div.peer"), update);
  list.dataset.empty = isGuard ? "None: calls are forwarded directly." : "Only a guard's own console knows its links.";
  setText($("#peers .count"), peers.length || "");
}

export function peersUnknown(why) {
  list.replaceChildren();
  list.dataset.empty = why;
  setText($("#peers .count"), "");
}

$("#peers .bar").append(button("button", "History", () => findCalls("event peer_")));
