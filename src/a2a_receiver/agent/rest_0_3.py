"""Conversion between A2A 0.3's JSON-RPC objects and the protobuf JSON of its HTTP+JSON binding.

It follows a2a-sdk, whose protobuf `bytes` field holds a file's base64 text and not its content.
"""

from base64 import b64encode
from contextlib import suppress
from typing import Any

from ..wire.models import decode_base64

type Json = dict[str, Any]

_MESSAGE_FIELDS = ("messageId", "contextId", "taskId", "metadata", "extensions")
_CONTAINER_FIELDS = ("task", "status", "message", "history", "artifacts")


def convert_request_body(params: Json) -> Json:
    """Return the body for the JSON-RPC `params` of a send or a push config registration."""
    if "message" not in params:
        config, parent = params["pushNotificationConfig"], f"tasks/{params['taskId']}"
        name = f"{parent}/pushNotificationConfigs/{config['id']}"
        resource = {"name": name, "pushNotificationConfig": config}
        return {"parent": parent, "configId": config["id"], "config": resource}
    message, configuration = params["message"], dict(params["configuration"])
    if config := configuration.pop("pushNotificationConfig", None):
        configuration["pushNotification"] = config
    body = {name: message[name] for name in _MESSAGE_FIELDS if name in message}
    body |= {"role": "ROLE_USER", "content": list(map(_encode_part, message["parts"]))}
    return params | {"message": body, "configuration": configuration}


def _encode_part(part: Json) -> Json:
    kind = part["kind"]
    content = {"data": part["data"]} if kind == "data" else part[kind]
    if kind == "file":
        content = dict(content)
        if "uri" in content:
            content["fileWithUri"] = content.pop("uri")
        else:
            content["fileWithBytes"] = b64encode(content.pop("bytes").encode()).decode()
    return {kind: content} | ({"metadata": part["metadata"]} if "metadata" in part else {})


def convert_response(value: Any) -> Any:
    """Return `value`, a response or a part of one, with its parts in the JSON-RPC format."""
    if isinstance(value, list):
        return list(map(convert_response, value))
    if not isinstance(value, dict):
        return value
    converted = {name: convert_response(value[name]) for name in _CONTAINER_FIELDS if name in value}
    if isinstance(parts := value.get("content", value.get("parts")), list):
        converted["parts"] = list(map(_decode_part, parts))
    return value | converted


def _decode_part(part: Any) -> Any:
    match part:
        case {"data": dict(wrapper)}:
            return part | {"data": wrapper.get("data", wrapper)}
        case {"file": {"fileWithUri": uri} as file}:
            return part | {"file": file | {"uri": uri}}
        case {"file": {"fileWithBytes": encoded} as file}:
            with suppress(ValueError):  # Other SDKs encode the content only once.
                base64_text = decode_base64(encoded).decode("ascii")
                if b64encode(decode_base64(base64_text)).decode() == base64_text:
                    encoded = base64_text
            return part | {"file": file | {"bytes": encoded}}
    return part
