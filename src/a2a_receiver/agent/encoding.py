"""Request encoding for each A2A protocol version and binding."""

import json
import re
from collections.abc import Collection
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, urlencode

from ..errors import AgentError
from .card import Interface, Negotiation
from .rest_0_3 import convert_request_body

type Json = dict[str, Any]
type Operation = Literal["send", "get", "cancel", "register", "list", "delete", "subscribe", "find"]


class EncodedRequest(NamedTuple):
    method: str
    url: str
    headers: dict[str, str]
    body: bytes | None


_JSONRPC_METHODS_1_0 = {
    "send": "SendMessage",
    "get": "GetTask",
    "cancel": "CancelTask",
    "register": "CreateTaskPushNotificationConfig",
    "list": "ListTaskPushNotificationConfigs",
    "delete": "DeleteTaskPushNotificationConfig",
    "subscribe": "SubscribeToTask",
    "find": "ListTasks",
}
_JSONRPC_METHODS_0_3 = {
    "send": "message/send",
    "get": "tasks/get",
    "cancel": "tasks/cancel",
    "register": "tasks/pushNotificationConfig/set",
    "list": "tasks/pushNotificationConfig/list",
    "delete": "tasks/pushNotificationConfig/delete",
}
_REST_ROUTES = {
    "send": ("POST", "/message:send"),
    "get": ("GET", "/tasks/{id}"),
    "cancel": ("POST", "/tasks/{id}:cancel"),
    "register": ("POST", "/tasks/{taskId}/pushNotificationConfigs"),
    "list": ("GET", "/tasks/{taskId}/pushNotificationConfigs"),
    "delete": ("DELETE", "/tasks/{taskId}/pushNotificationConfigs/{id}"),
    "subscribe": ("GET", "/tasks/{id}:subscribe"),
    "find": ("GET", "/tasks"),
}
A2A_MEDIA_TYPE = "application/a2a+json"


def get_method_name(operation: Operation) -> str:
    """Return the name of `operation` in A2A 1.0."""
    return _JSONRPC_METHODS_1_0[operation]


def encode_request(
    interface: Interface,
    operation: Operation,
    params: Json,
    extensions: Collection[str],
    negotiation: Negotiation,
) -> EncodedRequest:
    """Encode `operation` for `interface`. `params` must be A2A 1.0 JSON."""
    headers = {"A2A-Version": negotiation.version or interface.version}
    if extensions:
        headers["A2A-Extensions"] = ",".join(extensions)
        if not interface.is_1_x:
            headers["X-A2A-Extensions"] = headers["A2A-Extensions"]
    if operation == "subscribe" or (operation == "send" and interface.is_streaming_only):
        headers["Accept"] = "text/event-stream"
    elif interface.is_rest:
        headers["Accept"] = f"{A2A_MEDIA_TYPE}, application/json"

    if interface.is_rest:
        method, url, document = _encode_rest(interface, operation, params)
    else:
        method, (url, document) = "POST", _encode_jsonrpc(interface, operation, params)
    if method != "POST":
        return EncodedRequest(method, url, headers, None)
    is_a2a_json = interface.is_rest and negotiation.accepts_a2a_media_type
    headers["Content-Type"] = A2A_MEDIA_TYPE if is_a2a_json else "application/json"
    return EncodedRequest(method, url, headers, json.dumps(document, allow_nan=False).encode())


def _encode_jsonrpc(interface: Interface, operation: Operation, params: Json) -> tuple[str, Json]:
    if interface.is_1_x:
        methods = _JSONRPC_METHODS_1_0
        params = params | {"tenant": interface.tenant} if interface.tenant else params
    else:
        methods, params = _JSONRPC_METHODS_0_3, _convert_params_to_0_3(operation, params)
    url, method = interface.url, methods[operation]
    if interface.is_streaming_only:
        if operation == "send":
            method = "SendStreamingMessage" if interface.is_1_x else "message/stream"
        elif operation in ("get", "cancel"):
            url = url.replace("/message:stream", f"/tasks:{operation}")
        else:  # The agent may treat any request to this URL as a message, regardless of method.
            raise AgentError(f"the agent has no endpoint for the {operation} call", code=-32601)
    # Older .NET servers accept only a string as the ID.
    return url, {"jsonrpc": "2.0", "id": "1", "method": method, "params": params}


def _encode_rest(interface: Interface, operation: Operation, params: Json) -> tuple[str, str, Json]:
    """Return the method, the URL, and the body of a POST request."""
    method, route = _REST_ROUTES[operation]
    path_names = re.findall(r"{(\w+)}", route)
    path = route.format_map({name: _quote_path_segment(params[name]) for name in path_names})
    body = {name: value for name, value in params.items() if name not in path_names}
    if not interface.is_1_x:
        path = f"/v1{path}"
        if operation in ("send", "register"):
            body = convert_request_body(_convert_params_to_0_3(operation, params))
    elif interface.tenant:
        path = f"/{_quote_path_segment(interface.tenant)}{path}"
    base_url, _, query = interface.url.partition("?")
    query = "&".join(filter(None, [query, urlencode(body) if method == "GET" else ""]))
    return method, base_url.rstrip("/") + path + (query and f"?{query}"), body


def _quote_path_segment(text: str) -> str:
    # quote() does not escape dots, and a dot segment would resolve to the parent path.
    return quote(text, safe="") if text.strip(".") else "%2E" * len(text)


def _convert_params_to_0_3(operation: Operation, params: Json) -> Json:
    if operation == "send":
        message = params["message"]
        parts = [_convert_part_to_0_3(part) for part in message["parts"]]
        # 0.2.5 requires acceptedOutputModes. The SDKs treat an empty list as all modes.
        modes = params["configuration"].get("acceptedOutputModes", [])
        is_blocking = not params["configuration"]["returnImmediately"]
        configuration: Json = {"blocking": is_blocking, "acceptedOutputModes": modes}
        if config := params["configuration"].get("taskPushNotificationConfig"):
            configuration["pushNotificationConfig"] = _convert_config_to_0_3(config)
        return params | {
            "message": message | {"kind": "message", "role": "user", "parts": parts},
            "configuration": configuration,
        }
    if operation == "register":
        return {
            "taskId": params["taskId"],
            "pushNotificationConfig": _convert_config_to_0_3(params),
        }
    if operation == "delete":
        return {"id": params["taskId"], "pushNotificationConfigId": params["id"]}
    return {"id": params["taskId"]} if operation == "list" else params


def _convert_config_to_0_3(config: Json) -> Json:
    legacy_config = {name: config[name] for name in ("id", "url", "token")}
    if auth := config.get("authentication"):
        legacy_config["authentication"] = {
            "schemes": [auth["scheme"]],
            "credentials": auth["credentials"],
        }
    return legacy_config


def _convert_part_to_0_3(part: Json) -> Json:
    legacy_names = {"raw": "bytes", "url": "uri", "filename": "name", "mediaType": "mimeType"}
    if "raw" in part or "url" in part:
        kind, content = (
            "file",
            {legacy_name: part[name] for name, legacy_name in legacy_names.items() if name in part},
        )
    else:
        kind = "text" if "text" in part else "data"
        content = part.get(kind, {})
    metadata = {"metadata": part["metadata"]} if "metadata" in part else {}
    return {"kind": kind, kind: content} | metadata
