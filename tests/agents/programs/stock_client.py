"""Uses the installed `a2a-sdk` client, unchanged: `stock_client.py URL TOKEN TEXT`. It prints what it saw."""

import asyncio
import json
import sys
import uuid
from importlib.metadata import version

import httpx
from a2a import client, types

URL, TOKEN, TEXT = sys.argv[1:]


async def main():
    headers = {"Authorization": f"Bearer {TOKEN}"} if TOKEN else {}
    async with httpx.AsyncClient(headers=headers, timeout=300, trust_env=False) as http:
        card = await client.A2ACardResolver(http, URL).get_agent_card()
        if version("a2a-sdk").startswith("0."):
            message = types.Message(
                message_id=str(uuid.uuid4()), role="user", parts=[types.TextPart(text=TEXT)]
            )
            agent, params = client.A2AClient(http, agent_card=card), types.MessageSendParams(message=message)
            streamed = agent.send_message_streaming(types.SendStreamingMessageRequest(id="1", params=params))
            events = [event.model_dump_json() async for event in streamed]
            blocking = (
                await agent.send_message(types.SendMessageRequest(id="2", params=params))
            ).model_dump_json()
            cards = [card.model_dump_json()]
        else:

            async def send(streaming):
                agent = await client.create_client(
                    card, client.ClientConfig(httpx_client=http, streaming=streaming)
                )
                message = types.Message(
                    message_id=str(uuid.uuid4()), role="ROLE_USER", parts=[types.Part(text=TEXT)]
                )
                return agent, [
                    str(each) async for each in agent.send_message(types.SendMessageRequest(message=message))
                ]

            (_, events), (agent, [blocking]) = await send(True), await send(False)
            cards = [str(card), str(await agent.get_extended_agent_card(types.GetExtendedAgentCardRequest()))]
    print(json.dumps({"cards": cards, "events": events, "blocking": blocking}))


asyncio.run(main())
