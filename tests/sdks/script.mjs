// The steps and the HTTP server that the JavaScript agents share.

import { setTimeout as sleep } from "node:timers/promises";

// Node does not resolve modules from .agents, so the agents import packages by path.
import express from "../../.agents/node_modules/express/index.js";

export const DATA = { count: 3, snake_key: "héllo" };
export const FILE_BASE64 = Buffer.from([0xfb, 0xff, 0x00]).toString("base64");
export const FILE_NAME = "x.bin";
export const FILE_MEDIA_TYPE = "application/octet-stream";
export const RAISE_MESSAGE = "Script step 'raise' failed the executor";

export const BASE_CARD = {
  description: "Runs each message as a script.",
  version: "1.0.0",
  capabilities: { streaming: true, pushNotifications: true },
  defaultInputModes: ["text/plain"],
  defaultOutputModes: ["text/plain"],
  skills: [],
};

const receivedMessages = [];
const errorNames = [];

// `getMessageText(message)` returns the script in `message`.
// `createPublisher(context, bus)` returns an object that publishes events through one SDK.
// `errorFactories` maps the name of each SDK error to a function that creates it.
export function createScriptedExecutor(getMessageText, createPublisher, errorFactories) {
  errorNames.push(...Object.keys(errorFactories));
  const tasks = new Map();
  return {
    async execute(context, bus) {
      const { taskId, userMessage } = context;
      const text = getMessageText(userMessage);
      receivedMessages.push({ messageId: userMessage.messageId, taskId, text });
      const publisher = createPublisher(context, bus);
      if (text === "hello") {
        publisher.publishMessage("Hello");
        return;
      }
      if (!context.task) {
        const task = { context, questionCount: 0, isCanceled: false };
        task.cancellation = new Promise((resolve) => (task.resolveCancellation = resolve));
        tasks.set(taskId, task);
        if (!text.startsWith("early")) publisher.publishTask();
      }
      await runScript(text, tasks.get(taskId), publisher, errorFactories);
    },

    async cancelTask(taskId, bus) {
      const task = tasks.get(taskId);
      createPublisher(task.context, bus).publishStatus("canceled");
      task.isCanceled = true;
      task.resolveCancellation();
    },
  };
}

async function runScript(script, task, publisher, errorFactories) {
  for (const step of script.match(/\S+/g) ?? []) {
    if (task.isCanceled) return;
    const [name, argument] = step.split(":");
    switch (name) {
      case "early":
        break;
      case "sleep":
        await sleep(1000 * Number(argument));
        break;
      case "work":
        publisher.publishStatus("working");
        break;
      case "pause":
        await sleep(300);
        break;
      case "chunks":
        publisher.publishChunk("one ", { append: false, lastChunk: false });
        publisher.publishChunk("two ", { append: true, lastChunk: false });
        publisher.publishChunk("three", { append: true, lastChunk: true });
        break;
      case "data":
        publisher.publishData();
        break;
      case "ask":
        return publisher.publishStatus("input-required", `Question ${++task.questionCount}?`);
      case "done":
        return publisher.publishStatus("completed", "Done");
      case "fail":
        return publisher.publishStatus("failed", "It broke");
      case "hang":
        return task.cancellation;
      case "raise":
        throw argument ? errorFactories[argument]() : new Error(RAISE_MESSAGE);
      default:
        throw new Error(`Unknown step ${step}`);
    }
  }
}

// Serves the routes from `mountRoutes(app, url)` on a free loopback port until stdin closes.
export function serveApp(mountRoutes) {
  // The SDKs log every push, and the parent process reads only the URL from stdout.
  console.log = console.info = console.error;
  process.stdin.on("end", () => process.exit(0)).resume();

  const app = express();
  app.get("/received", (request, response) => response.json(receivedMessages));
  app.get("/errors", (request, response) => response.json(errorNames));
  const server = app.listen(0, "127.0.0.1", () => {
    const url = `http://127.0.0.1:${server.address().port}`;
    mountRoutes(app, url);
    process.stdout.write(`${url}\n`);
  });
  // A long timeout prevents a race between connection reuse and the server's close.
  server.keepAliveTimeout = 600_000;
}
