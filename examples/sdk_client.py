"""An application that sends a task with an a2a-sdk client and tracks it with the receiver.

python examples/sdk_client.py [agent URL]
"""

import asyncio
import socket
import sys

import uvicorn
from a2a import helpers
from a2a.client import create_client
from a2a.types import Role, SendMessageConfiguration, SendMessageRequest
from fastapi import FastAPI

from a2a_receiver import AsyncReceiver
from a2a_receiver.fastapi import router


async def send_order(receiver, agent_url):
    binding = await receiver.bind(agent_url, id="order-17")
    request = SendMessageRequest(
        message=helpers.new_text_message("Sum up the revenue", role=Role.ROLE_USER),
        configuration=SendMessageConfiguration(task_push_notification_config=binding.config),
    )
    async with await create_client(agent_url) as client:
        async for response in client.send_message(request):
            await receiver.attach("order-17", response)
    task = await receiver.wait("order-17", timeout=30)
    print(task.state, task.binding_state, task.text)


async def main(agent_url):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        receiver = AsyncReceiver(
            f"http://127.0.0.1:{listener.getsockname()[1]}/a2a", store=":memory:"
        )
        app = FastAPI()
        app.include_router(router(receiver), prefix="/a2a")
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        server_task = asyncio.create_task(server.serve([listener]))
        try:
            await send_order(receiver, agent_url)
        finally:
            server.should_exit = True
            await server_task


asyncio.run(main(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:9999"))
