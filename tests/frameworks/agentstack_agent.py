"""A scripted agent on Agent Stack, which sends each token as a status message."""

from typing import Annotated

import scripted
from a2a.types import Message
from a2a.utils import get_message_text
from agentstack_sdk.a2a.extensions.interactions import approval
from agentstack_sdk.server import Server
from agentstack_sdk.server.context import RunContext

APPROVAL_SPEC = approval.ApprovalExtensionSpec(approval.ApprovalExtensionParams())
server = Server()


@server.agent(name="scripted")
async def run_agent(
    message: Message,
    context: RunContext,
    approvals: Annotated[approval.ApprovalExtensionServer, APPROVAL_SPEC],
):
    """Pays."""
    text = get_message_text(message)
    result = scripted.run_task(text)
    if not scripted.list_due_bills(text, 0):
        for token in ("It", " is", f" {result[:3]}", result[3:]):
            yield token
        return
    request = approval.GenericApprovalRequest(title="Pay the rent?")
    response = await approvals.request_approval(request, context=context)
    yield scripted.record_payment("rent", text) if response.approved else "declined"


server.run(host="127.0.0.1", port=scripted.PORT, self_registration=False, configure_telemetry=False)
