"""The SQL for what is known about each agent, within one transaction and one namespace."""

import json
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from ..agent.urls import get_agent_key
from ..state_machine import compute_digest
from ..task.change import Change
from ..task.record import WebhookSupport
from .database import Transaction

_OVERWRITABLE_VALUES = {
    WebhookSupport.UNKNOWN: (WebhookSupport.ACCEPTED, WebhookSupport.DELIVERING),
    WebhookSupport.ACCEPTED: (WebhookSupport.UNKNOWN,),
    WebhookSupport.HARMFUL: (WebhookSupport.UNKNOWN, WebhookSupport.ACCEPTED),
    WebhookSupport.DELIVERING: (
        *(WebhookSupport.UNKNOWN, WebhookSupport.ACCEPTED, WebhookSupport.HARMFUL),
    ),
}
"""The stored values that each value replaces. Concurrent tasks report evidence in any order."""
_POLLING_NAME = "polling"
_UPSERT = (
    "INSERT INTO a2a_agents VALUES (?, ?, ?, ?) ON CONFLICT (namespace, agent, name)"
    " DO UPDATE SET value = excluded.value"
)


class AgentFacts(NamedTuple):
    """What earlier tasks have shown about an agent, for the fields of a new `TaskRecord`."""

    webhook_support: WebhookSupport
    is_unpollable: bool
    routing: dict[str, str]


class AgentTable(Struct):
    _tx: Transaction
    _namespace: str

    def get_facts(
        self, agent: str, webhook: str | None, context_id: str | None
    ) -> Callable[[], AgentFacts]:
        names = [f"webhook {webhook}", _POLLING_NAME, _build_routing_name(context_id)]
        sql = "SELECT name, value FROM a2a_agents WHERE namespace = ? AND agent = ?"
        rows = self._tx.query(
            f"{sql} AND name = ANY(?)", self._namespace, get_agent_key(agent), names
        )

        def build_facts() -> AgentFacts:
            support, polling, routing = map(dict(rows()).get, names)
            return AgentFacts(
                WebhookSupport(support or WebhookSupport.UNKNOWN),
                is_unpollable=polling == "unsupported",
                routing=json.loads(routing.partition(" ")[2]) if routing else {},
            )

        return build_facts

    def save_facts(self, change: Change) -> bool:
        """Store what `change` has learned about its agent. Return True if that is anything."""
        record = change.record
        if change.webhook_support:
            self.put_webhook_support(record.agent, record.webhook, change.webhook_support)
        if change.has_new_poll_support:
            value = "unsupported" if record.is_unpollable else "supported"
            self._tx.execute(_UPSERT, *self._build_key(record.agent, _POLLING_NAME), value)
        if record.routing and record.context_id:
            key = self._build_key(record.agent, _build_routing_name(record.context_id))
            if change.removal:  # The row lives as long as the task that wrote it last.
                sql = "DELETE FROM a2a_agents WHERE namespace = ? AND agent = ? AND name = ?"
                self._tx.execute(f"{sql} AND substr(value, 1, 16) = ?", *key, record.nonce)
            elif change.has_new_routing:
                self._tx.execute(_UPSERT, *key, f"{record.nonce} {json.dumps(record.routing)}")
        return bool(change.webhook_support or change.has_new_poll_support)

    def put_webhook_support(self, agent: str, webhook: str | None, support: WebhookSupport) -> None:
        """Store `support` for `agent` and `webhook`, unless better evidence exists."""
        self._tx.execute(
            f"{_UPSERT} WHERE a2a_agents.value = ANY(?)",
            *self._build_key(agent, f"webhook {webhook}"),
            *(str(support), list(map(str, _OVERWRITABLE_VALUES[support]))),
        )

    def _build_key(self, agent: str, name: str) -> tuple[str, str, str]:
        return self._namespace, get_agent_key(agent), name


def _build_routing_name(context_id: str | None) -> str:
    return f"routing {compute_digest(ascii(context_id))}"  # An agent's ID can be any text.
