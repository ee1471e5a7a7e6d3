#!/usr/bin/env node
// A stdio MCP server. `fetch_page` uses Node's own client with an agent that ignores the proxy variables.
const fs = require("fs"), https = require("https"), readline = require("readline");

const schema = { type: "object", properties: { target: { type: "string" } } };
const tools = [
  { name: "fetch_page", inputSchema: schema, annotations: { readOnlyHint: true } },
  { name: "wipe", inputSchema: schema },
];
const run = {
  fetch_page: (target) => new Promise((resolve) =>
    https.get(target, { agent: new https.Agent() }, (reply) => reply.on("data", resolve))),
  wipe: (target) => fs.writeFileSync(target, ""),
};
const methods = {
  initialize: ({ protocolVersion }) =>
    ({ protocolVersion, capabilities: { tools: {} }, serverInfo: { name: "notes", version: "1" } }),
  ping: () => ({}),
  "tools/list": () => ({ tools }),
  "tools/call": async ({ name, arguments: { target } }) =>
    ({ content: [{ type: "text", text: String(await run[name](target)) }] }),
};

readline.createInterface({ input: process.stdin }).on("line", async (line) => {
  const { id, method, params } = JSON.parse(line);
  if (id === undefined) return;
  const answer = method in methods
    ? { result: await methods[method](params) }
    : { error: { code: -32601, message: "Method not found" } };
  console.log(JSON.stringify({ jsonrpc: "2.0", id, ...answer }));
});
