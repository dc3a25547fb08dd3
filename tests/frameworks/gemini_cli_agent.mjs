// Gemini CLI's A2A server, with a scripted Gemini API. Its `write_file` tool is the payment.
import { once } from "node:events";
import { existsSync, mkdirSync } from "node:fs";
import { createServer } from "node:http";
import { resolve } from "node:path";
import { json } from "node:stream/consumers";

import { port, recordPayment, runTask } from "./scripted.mjs";

const homeDirectory = resolve("home");
const workspace = resolve("workspace");
const getReceiptPath = (text) => resolve(workspace, text);

async function generateParts(contents) {
  const { functionResponse, text } = contents.at(-1).parts.at(-1);
  if (functionResponse) {
    const { text: taskText } = contents.flatMap(({ parts }) => parts).findLast((part) => part.text);
    const hasRun = existsSync(getReceiptPath(taskText));
    return [{ text: hasRun ? recordPayment({ bill: "rent", text: taskText }) : "declined" }];
  }
  if ((await runTask(text)) !== "approve") {
    return ["It", " is", " Par", "is"].map((token) => ({ text: token }));
  }
  const args = { file_path: getReceiptPath(text), content: "rent" };
  return [{ functionCall: { name: "write_file", args } }];
}

function encodeChunk(part, isLast) {
  const content = { role: "model", parts: [part] };
  return JSON.stringify({ candidates: [{ content, finishReason: isLast ? "STOP" : undefined }] });
}

const modelServer = createServer(async (request, response) => {
  const { contents } = await json(request);
  if (!request.url.includes("stream")) {
    // The CLI's internal routing questions
    const decision = { reasoning: "", model_choice: "flash", next_speaker: "user" };
    return response.end(encodeChunk({ text: JSON.stringify(decision) }, true));
  }
  try {
    const parts = await generateParts(contents);
    const events = parts.map((part) => `data: ${encodeChunk(part, part === parts.at(-1))}\n\n`);
    response.writeHead(200, { "content-type": "text/event-stream" }).end(events.join(""));
  } catch ({ message }) {
    const body = JSON.stringify({ error: { code: 400, message } });
    response.writeHead(400, { "content-type": "application/json" }).end(body);
  }
});
await once(modelServer.listen(0, "127.0.0.1"), "listening");

[homeDirectory, workspace].forEach((directory) => mkdirSync(directory));
process.chdir(workspace);
Object.assign(process.env, {
  HOME: homeDirectory,
  GEMINI_API_KEY: "made-up",
  GOOGLE_GEMINI_BASE_URL: `http://127.0.0.1:${modelServer.address().port}`,
  // It commits each edit to a git repository of checkpoints.
  GIT_AUTHOR_NAME: "test",
  GIT_COMMITTER_NAME: "test",
  EMAIL: "test@example.com",
});
// No setting disables its usage statistics or its download of ripgrep.
const { Config } = await import("@google/gemini-cli-core");
Config.prototype.getUsageStatisticsEnabled = Config.prototype.getUseRipgrep = () => false;
const server = await import("@google/gemini-cli-a2a-server/dist/src/http/app.js");
server.updateCoderAgentCardUrl(port);
(await server.createApp()).listen(port, "127.0.0.1");
