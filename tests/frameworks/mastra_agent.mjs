// A scripted agent on Mastra. `approve` uses `requireApproval`, and `suspend` a tool that asks.
import { serve } from "@hono/node-server";
import { Mastra } from "@mastra/core";
import { Agent } from "@mastra/core/agent";
import { InMemoryStore } from "@mastra/core/storage";
import { createTool } from "@mastra/core/tools";
import { MastraServer } from "@mastra/hono";
import { Memory } from "@mastra/memory";
import { InMemoryTaskStore } from "@mastra/server/a2a/store";
import { Hono } from "hono";
import { z } from "zod";

import { port, recordPayment, runTask } from "./scripted.mjs";

const toolOptions = {
  description: "Pay a bill.",
  inputSchema: z.object({ bill: z.string(), text: z.string() }),
};
const tools = {
  approve: createTool({
    ...toolOptions,
    id: "approve",
    requireApproval: true,
    execute: async (input) => recordPayment(input),
  }),
  suspend: createTool({
    ...toolOptions,
    id: "suspend",
    resumeSchema: z.object({ confirmed: z.boolean() }),
    async execute(input, { agent }) {
      if (!agent.resumeData) return agent.suspend({ message: "Pay the bill?" });
      return agent.resumeData.confirmed ? recordPayment(input) : "declined";
    },
  }),
};

async function generatePart({ role, content }) {
  if (role === "tool") {
    return { type: "text", text: content.at(-1).output.value === "paid" ? "paid" : "declined" };
  }
  const [{ text }] = content;
  const toolName = await runTask(text);
  if (!(toolName in tools)) return { type: "text", text: "Paris" };
  const input = JSON.stringify({ bill: "rent", text });
  return { type: "tool-call", toolCallId: crypto.randomUUID(), toolName, input };
}

const model = {
  specificationVersion: "v2",
  provider: "scripted",
  modelId: "scripted",
  supportedUrls: {},
  async doGenerate({ prompt }) {
    const part = await generatePart(prompt.at(-1));
    const usage = { inputTokens: 1, outputTokens: 1, totalTokens: 2 };
    return { content: [part], finishReason: part.text ? "stop" : "tool-calls", usage, warnings: [] };
  },
  async doStream(options) {
    const { content: [part], finishReason, usage } = await this.doGenerate(options);
    const textChunks = ["start", "delta", "end"].map((step) => ({
      type: `text-${step}`,
      id: "text",
      delta: part.text,
    }));
    const chunks = [...(part.text ? textChunks : [part]), { type: "finish", finishReason, usage }];
    return { stream: ReadableStream.from(chunks) };
  },
};

const scripted = new Agent({
  id: "scripted",
  name: "scripted",
  instructions: "Pays.",
  model,
  tools,
  memory: new Memory(),
});
const mastra = new Mastra({ agents: { scripted }, storage: new InMemoryStore() });
const app = new Hono();
await new MastraServer({ app, mastra, taskStore: new InMemoryTaskStore() }).init();
serve({ fetch: app.fetch, hostname: "127.0.0.1", port });
