// The counterpart of scripted.py, for the agents that run as `node NAME_agent.mjs PORT LOG_FILE`.
import { appendFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";

const MAX_LIFETIME_MS = 900_000;

export const port = Number(process.argv[2]);
setTimeout(() => process.exit(1), MAX_LIFETIME_MS); // Terminates an orphaned agent process.

const appendLogLine = (line) => appendFileSync(process.argv[3], `${line}\n`);

/** Log the task's start, throw or sleep as `text` specifies, and return its first word. */
export async function runTask(text) {
  appendLogLine(`run ${text}`);
  const [command, seconds] = text.split(" ");
  if (command === "fail") throw new Error("The model failed");
  if (command === "slow") await sleep(seconds * 1000);
  return command;
}

/** Log the payment of `bill`, the side effect that requires approval. */
export function recordPayment({ bill, text }) {
  appendLogLine(`paid ${bill} for ${text}`);
  return "paid";
}
