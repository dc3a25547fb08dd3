"""Google ADK adapter: a question is a function call, and the reply is its function response."""

from functools import partial
from typing import Any

from ..wire.models import Part
from .base import (
    FrameworkAdapter,
    Prompt,
    build_answer_error,
    convert_to_schema,
    format_as_text,
    format_call,
    get_nested,
    require_boolean,
)

_DEFAULT_HINT_PREFIX = "Please approve or reject the tool call"


def _read_prompts(part: Part) -> list[Prompt]:
    call_id, name, args = (get_nested(part.data, key) for key in ("id", "name", "args"))
    if not call_id or get_nested(part.metadata, "adk_type") == "function_response":
        return []
    build_prompt = partial(Prompt, {"id": call_id, "name": name})
    match name:
        case "adk_request_confirmation":
            tool = get_nested(args, "originalFunctionCall")
            hint = get_nested(args, "toolConfirmation", "hint")
            prompt_text = (
                f"Approve {format_call(get_nested(tool, 'name'), get_nested(tool, 'args'))}?"
                if tool
                else ""
            )
            if hint and not (tool and str(hint).startswith(_DEFAULT_HINT_PREFIX)):
                prompt_text = f"{hint} {prompt_text}".strip()
            payload = get_nested(args, "toolConfirmation", "payload")
            return [
                build_prompt(
                    prompt_text or "Approve?",
                    partial(_convert_confirmation, bool(payload)),
                    "approval",
                )
            ]
        case "adk_request_credential":
            # The other fields of the config can contain the agent's secrets.
            config = get_nested(args, "authConfig")
            auth_uri = get_nested(config, "exchangedAuthCredential", "oauth2", "authUri")
            auth_details = auth_uri or get_nested(config, "authScheme")
            return [
                build_prompt(
                    f"Authorization is needed: {format_as_text(auth_details)}",
                    _convert_credential,
                    "auth",
                )
            ]
        case "adk_request_input":
            prompt_fields = {
                key: value for key in ("message", "payload") if (value := get_nested(args, key))
            }
            return [
                build_prompt(
                    format_as_text(prompt_fields),
                    partial(_convert_result, get_nested(args, "response_schema")),
                )
            ]
    if get_nested(part.metadata, "adk_is_long_running"):
        return [
            build_prompt(
                f"What is the result of {format_call(name, args)}?", partial(_convert_result, None)
            )
        ]
    return []


def _convert_confirmation(requires_payload: bool, value: Any) -> Any:
    has_confirmed_flag = isinstance(get_nested(value, "confirmed"), bool)
    if has_confirmed_flag and value.keys() <= {"confirmed", "payload"}:
        return value
    # The tool may read only the payload, so True without a payload might not approve the call.
    if requires_payload and value is not False:
        raise build_answer_error(
            "value must be False, or include a payload like the one in question.data",
            '{"confirmed": True, "payload": ...}',
        )
    return {"confirmed": require_boolean(value)}


def _convert_credential(value: Any) -> Any:
    if not isinstance(value, dict):
        raise build_answer_error(
            "value must be the authConfig in question.data, with a credential added",
            '{**auth_config, "exchangedAuthCredential": ...}',
        )
    return value


def _convert_result(schema: object, value: Any) -> Any:
    return value if isinstance(value, dict) else {"result": convert_to_schema(schema, value)}


def _build_parts(answers: list[tuple[Any, Any]]) -> list[Part]:
    return [
        Part(data={**call, "response": value}, metadata={"adk_type": "function_response"})
        for call, value in answers
    ]


def _is_credential(part: Part) -> bool:
    return get_nested(part.data, "name") == "adk_request_credential" and "response" in part.data


ADAPTER = FrameworkAdapter(_read_prompts, _build_parts, "response", is_credential=_is_credential)
