"""The JSON-RPC methods of a fake agent."""

from collections.abc import Callable
from datetime import datetime

import httpx

from ..errors import METHOD_NOT_FOUND, NOT_CANCELABLE, TASK_NOT_FOUND, UNSUPPORTED_OPERATION
from .remote import Json, RemoteTask
from .response_stream import FakeResponseStream

_TERMINAL_STATE_ERROR = "Task is in a terminal state"


class RpcService:
    def __init__(
        self,
        tasks: dict[str, RemoteTask],
        receive_message: Callable[[RemoteTask | None, Json], RemoteTask],
        register_push_config: Callable[[RemoteTask, Json], None],
        *,
        streams: bool,
        lists_tasks: bool,
        answers_when_done: bool,
        webhook_error: int | None,
    ) -> None:
        self._tasks = tasks
        self._receive_message = receive_message
        self._register_push_config = register_push_config
        self._streams = streams
        self._lists_tasks = lists_tasks
        self._answers_when_done = answers_when_done
        self._webhook_error = webhook_error

    def handle_request(self, rpc_request: Json, request: httpx.Request) -> httpx.Response:
        params = rpc_request["params"]
        task_id = params.get("message", params).get("taskId") or params.get("id")
        task = self._tasks.get(task_id)
        if task_id and task is None:
            return build_error_response(rpc_request, TASK_NOT_FOUND, "Task not found")
        has_push_config = "url" in params or "taskPushNotificationConfig" in params.get(
            "configuration", {}
        )
        if has_push_config and self._webhook_error:
            return build_error_response(rpc_request, self._webhook_error, "Request rejected")
        match rpc_request["method"], task:
            case "CancelTask", RemoteTask(has_ended=True):
                return build_error_response(rpc_request, NOT_CANCELABLE, _TERMINAL_STATE_ERROR)
            case "SendMessage" | "SubscribeToTask", RemoteTask(has_ended=True):
                return build_error_response(
                    rpc_request, UNSUPPORTED_OPERATION, _TERMINAL_STATE_ERROR
                )
            case "SendMessage", _:
                return self._handle_send_message(rpc_request, request, task)
            case "SubscribeToTask", RemoteTask() as task if self._streams:
                task.add_subscriber(stream := FakeResponseStream(request))
                return httpx.Response(
                    200, headers={"Content-Type": "text/event-stream"}, stream=stream
                )
            case "ListTasks", _ if self._lists_tasks:
                return _build_response(rpc_request, self._list_tasks(params))
            case "GetTask", RemoteTask() as task:
                return _build_response(rpc_request, task.to_dict())
            case "CancelTask", RemoteTask() as task:
                task.move("canceled")
                return _build_response(rpc_request, task.to_dict())
            case "CreateTaskPushNotificationConfig", RemoteTask() as task:
                self._register_push_config(task, params)
                return _build_response(rpc_request, params)
            case "DeleteTaskPushNotificationConfig", RemoteTask() as task:
                task.configs.pop(params["id"], None)
                return _build_response(rpc_request, {})
            case "ListTaskPushNotificationConfigs", RemoteTask() as task:
                return _build_response(rpc_request, {"configs": list(task.configs.values())})
        return build_error_response(rpc_request, METHOD_NOT_FOUND, "Method not found")

    def _handle_send_message(
        self, rpc_request: Json, request: httpx.Request, task: RemoteTask | None
    ) -> httpx.Response:
        previous_stop_count = task.stop_count if task else 0
        task = self._receive_message(task, rpc_request["params"])
        if not self._answers_when_done or task.stop_count > previous_stop_count:
            return _build_response(rpc_request, {"task": task.to_dict()})
        task.add_pending_response(stream := FakeResponseStream(request))
        return httpx.Response(200, stream=stream)

    def _list_tasks(self, params: Json) -> Json:
        """Return one page of the tasks that match `params`, newest first and without artifacts."""
        cutoff = params.get("statusTimestampAfter")
        start_index = int(params.get("pageToken", 0))
        snapshots = []
        for task in reversed(self._tasks.values()):
            snapshot = task.to_dict()
            timestamp = snapshot["status"].get("timestamp")
            is_before_cutoff = (
                cutoff
                and timestamp
                and datetime.fromisoformat(timestamp) < datetime.fromisoformat(cutoff)
            )
            if not is_before_cutoff and params.get("contextId") in (None, task.context_id):
                del snapshot["artifacts"], snapshot["history"][: -params.get("historyLength", 0)]
                snapshots.append(snapshot)
        end_index = start_index + params.get("pageSize", 50)
        next_page_token = str(end_index) if end_index < len(snapshots) else ""
        return {"tasks": snapshots[start_index:end_index], "nextPageToken": next_page_token}


def build_error_response(
    rpc_request: Json, code: int, message: str, status: int = 200
) -> httpx.Response:
    error = {"code": code, "message": message}
    return httpx.Response(status, json={"jsonrpc": "2.0", "id": rpc_request["id"], "error": error})


def _build_response(rpc_request: Json, result: Json) -> httpx.Response:
    return httpx.Response(200, json={"jsonrpc": "2.0", "id": rpc_request["id"], "result": result})
