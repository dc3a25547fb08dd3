"""The Flask adapter: a blueprint and a response function for the webhook."""

from urllib.parse import urlsplit

from .receiver import Receiver
from .verifier.request import parse_content_length

try:
    import flask
except ImportError as error:
    raise ImportError("a2a_receiver.flask needs the extra a2a-receiver[flask]") from error

__all__ = ["blueprint", "respond"]


def blueprint(receiver: Receiver, name: str = "a2a_receiver") -> flask.Blueprint:
    """Return a blueprint for the webhook. Its default prefix is the path of `receiver.url`."""
    _require_blocking_receiver(receiver)
    routes = flask.Blueprint(name, __name__, url_prefix=urlsplit(receiver.url or "").path)

    # `strict_slashes` is off because senders do not follow a trailing-slash redirect.
    @routes.route("/<string(length=32):binding_id>", methods=["GET", "POST"], strict_slashes=False)
    def webhook(binding_id: str) -> flask.Response:
        return respond(receiver, flask.request, binding_id)

    return routes


def respond(receiver: Receiver, request: flask.Request, binding_id: str) -> flask.Response:
    """Return the response to `request`, for a custom route. Reading stops at `max_body_bytes`."""
    _require_blocking_receiver(receiver)
    max_body_bytes, body = receiver.settings.max_body_bytes, b""
    if parse_content_length(request.headers.get("Content-Length", "")) <= max_body_bytes:
        # `get_data` stops one byte past the limit, and returns the cached body if a hook read it.
        request.max_content_length = max_body_bytes + 1
        body = request.get_data()
    outcome = receiver.handle(
        binding_id, request.headers, body, method=request.method, query=request.query_string
    )
    return flask.Response(outcome.body, outcome.status, dict(outcome.headers))


def _require_blocking_receiver(receiver: object) -> None:
    if not isinstance(receiver, Receiver):
        raise TypeError("Flask requires a Receiver; it has no event loop to run an AsyncReceiver")
