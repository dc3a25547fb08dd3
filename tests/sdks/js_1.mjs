// A scripted agent on @a2a-js/sdk 1.x.

import { randomUUID } from "node:crypto";
import { parseArgs } from "node:util";

import * as errors from "../../.agents/node_modules/a2a-sdk-1/dist/errors/index.js";
import * as types from "../../.agents/node_modules/a2a-sdk-1/dist/index.js";
import * as http from "../../.agents/node_modules/a2a-sdk-1/dist/server/express/index.js";
import * as sdk from "../../.agents/node_modules/a2a-sdk-1/dist/server/index.js";
import * as script from "./script.mjs";

const { binding, tenant } = parseArgs({
  options: {
    binding: { type: "string", default: "jsonrpc" },
    tenant: { type: "string", default: "" },
  },
}).values;
if (!["jsonrpc", "rest"].includes(binding)) throw new Error(`Unknown binding ${binding}`);

// Excludes the binding-specific subclasses, such as RestTaskNotFoundError.
const ERROR_FACTORIES = Object.fromEntries(
  Object.entries(errors)
    .filter(([name]) => /^(?!Rest|JsonRpc)[A-Z]\w*Error$/.test(name))
    .map(([name, ErrorType]) => [name, () => new ErrorType(script.RAISE_MESSAGE)]),
);

const getMessageText = (message) =>
  message.parts.map(({ content }) => (content?.$case === "text" ? content.value : "")).join("");

function createPublisher({ taskId, contextId, userMessage }, bus) {
  const publishEvent = (kind, type, json) =>
    bus.publish(sdk.AgentEvent[kind](type.fromJSON(json)));
  const buildMessage = (text) => ({
    messageId: randomUUID(),
    role: "ROLE_AGENT",
    contextId,
    parts: [{ text }],
  });
  const buildStatus = (state, text) => ({
    state: `TASK_STATE_${state.toUpperCase().replace("-", "_")}`,
    message: text && { ...buildMessage(text), taskId },
    timestamp: new Date().toISOString(),
  });
  const publishArtifact = (artifactId, parts, flags) =>
    publishEvent("artifactUpdate", types.TaskArtifactUpdateEvent, {
      taskId,
      contextId,
      artifact: { artifactId, parts },
      ...flags,
    });

  return {
    publishMessage: (text) => publishEvent("message", types.Message, buildMessage(text)),
    publishTask: () =>
      publishEvent("task", types.Task, {
        id: taskId,
        contextId,
        status: buildStatus("submitted"),
        history: [types.Message.toJSON(userMessage)],
      }),
    publishStatus: (state, text) =>
      publishEvent("statusUpdate", types.TaskStatusUpdateEvent, {
        taskId,
        contextId,
        status: buildStatus(state, text),
      }),
    publishChunk: (text, flags) => publishArtifact("report", [{ text }], flags),
    publishData: () =>
      publishArtifact("data", [
        { data: script.DATA },
        { raw: script.FILE_BASE64, filename: script.FILE_NAME, mediaType: script.FILE_MEDIA_TYPE },
      ]),
  };
}

// Rejects requests whose tenant is not `tenant`. The SDK does not validate it.
function requireTenant(handler) {
  for (const name of [
    "sendMessage",
    "sendMessageStream",
    "getTask",
    "listTasks",
    "cancelTask",
    "resubscribe",
    "createTaskPushNotificationConfig",
    "getTaskPushNotificationConfig",
    "listTaskPushNotificationConfigs",
    "deleteTaskPushNotificationConfig",
  ]) {
    const method = handler[name].bind(handler);
    handler[name] = (params, context) => {
      if (context.tenant !== tenant) throw new errors.RequestMalformedError("Wrong tenant");
      return method(params, context);
    };
  }
}

script.serveApp((app, url) => {
  const isRest = binding === "rest";
  const card = {
    ...script.BASE_CARD,
    name: "js-1",
    supportedInterfaces: [
      {
        url: isRest ? url : `${url}/`,
        protocolBinding: isRest ? "HTTP+JSON" : "JSONRPC",
        protocolVersion: process.env.AGENT_PROTOCOL_VERSION ?? "1.0",
        tenant,
      },
    ],
  };
  // The card declares push support, so the handler creates the default config store and sender.
  const requestHandler = new sdk.DefaultRequestHandler(
    card,
    new sdk.InMemoryTaskStore(),
    script.createScriptedExecutor(getMessageText, createPublisher, ERROR_FACTORIES),
  );
  if (tenant) requireTenant(requestHandler);

  const createHandler = isRest ? http.restHandler : http.jsonRpcHandler;
  app.use(
    "/.well-known/agent-card.json",
    http.agentCardHandler({ agentCardProvider: requestHandler }),
  );
  app.use(createHandler({ requestHandler, userBuilder: http.UserBuilder.noAuthentication }));
});
