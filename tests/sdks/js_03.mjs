// A scripted agent on @a2a-js/sdk 0.3.

import { randomUUID } from "node:crypto";
import { parseArgs } from "node:util";

import * as http from "../../.agents/node_modules/a2a-sdk-03/dist/server/express/index.js";
import * as sdk from "../../.agents/node_modules/a2a-sdk-03/dist/server/index.js";
import * as script from "./script.mjs";

parseArgs({ options: {} }); // Rejects the options that only the 1.x agent supports.

const ERROR_FACTORIES = Object.fromEntries(
  Object.getOwnPropertyNames(sdk.A2AError)
    .filter((name) => typeof sdk.A2AError[name] === "function")
    .map((name) => [name, () => sdk.A2AError[name](script.RAISE_MESSAGE)]),
);

const getMessageText = (message) => message.parts.map((part) => part.text ?? "").join("");

function createPublisher({ taskId, contextId, userMessage }, bus) {
  const buildMessage = (text) => ({
    kind: "message",
    messageId: randomUUID(),
    role: "agent",
    contextId,
    parts: [{ kind: "text", text }],
  });
  const buildStatus = (state, text) => ({
    state,
    message: text && { ...buildMessage(text), taskId },
    timestamp: new Date().toISOString(),
  });
  const publishUpdate = (kind, fields) => bus.publish({ kind, taskId, contextId, ...fields });
  const publishArtifact = (artifactId, parts, flags) =>
    publishUpdate("artifact-update", { artifact: { artifactId, parts }, ...flags });

  return {
    publishMessage: (text) => bus.publish(buildMessage(text)),
    publishTask: () =>
      bus.publish({
        kind: "task",
        id: taskId,
        contextId,
        status: buildStatus("submitted"),
        history: [userMessage],
      }),
    publishStatus: (state, text) =>
      publishUpdate("status-update", {
        status: buildStatus(state, text),
        final: state !== "working",
      }),
    publishChunk: (text, flags) => publishArtifact("report", [{ kind: "text", text }], flags),
    publishData: () =>
      publishArtifact("data", [
        { kind: "data", data: script.DATA },
        {
          kind: "file",
          file: {
            bytes: script.FILE_BASE64,
            name: script.FILE_NAME,
            mimeType: script.FILE_MEDIA_TYPE,
          },
        },
      ]),
  };
}

script.serveApp((app, url) => {
  const card = {
    ...script.BASE_CARD,
    name: "js-0.3",
    url: `${url}/`,
    preferredTransport: "JSONRPC",
    protocolVersion: "0.3.0",
  };
  // The card declares push support, so the handler creates the default config store and sender.
  const requestHandler = new sdk.DefaultRequestHandler(
    card,
    new sdk.InMemoryTaskStore(),
    script.createScriptedExecutor(getMessageText, createPublisher, ERROR_FACTORIES),
  );

  app.use(
    "/.well-known/agent-card.json",
    http.agentCardHandler({ agentCardProvider: requestHandler }),
  );
  app.use(http.jsonRpcHandler({ requestHandler, userBuilder: http.UserBuilder.noAuthentication }));
});
