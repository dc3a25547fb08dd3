// A scripted agent on Google ADK for JavaScript.
import { A2AAgentExecutor, BaseLlm, FunctionTool, LlmAgent, toA2a } from "@google/adk";
import { z } from "zod";

import { port, recordPayment, runTask } from "./scripted.mjs";

class ScriptedModel extends BaseLlm {
  async *generateContentAsync({ contents }) {
    const { functionResponse, text } = contents.at(-1).parts.at(-1);
    let part = { text: "Paris" };
    if (functionResponse) {
      part = { text: functionResponse.response.result ?? "declined" };
    } else if ((await runTask(text)) === "approve") {
      part = { functionCall: { name: "pay", args: { bill: "rent", text } } };
    }
    yield { content: { role: "model", parts: [part] } };
  }
}

const payTool = new FunctionTool({
  name: "pay",
  description: "Pay a bill.",
  parameters: z.object({ bill: z.string(), text: z.string() }),
  requireConfirmation: true,
  execute: recordPayment,
});
const model = new ScriptedModel({ model: "scripted" });
const agent = new LlmAgent({ name: "scripted", description: "Pays.", model, tools: [payTool] });
const runConfig = { allowRemoteToolConfirmation: true }; // By default it ignores an approval.
const app = await toA2a(agent, {
  host: "127.0.0.1",
  port,
  allowUnauthenticated: true,
  agentExecutorFactory: (runner) => new A2AAgentExecutor({ runner, runConfig }),
});
app.listen(port, "127.0.0.1");
