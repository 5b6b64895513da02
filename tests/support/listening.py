"""A client of the test server's routes and websocket."""

import asyncio
import json
import urllib.error
import urllib.request
import uuid

import aiohttp


def ask(server, route, method="GET", body=None):
    request = urllib.request.Request(server.url + route, body, method=method)
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        return response.status, json.loads(response.read()) if "json" in response.headers["Content-Type"] else None


def listen(server, graph, on_event=lambda kind: None, earlier=None):
    """Every event of one prompt, through a client that shares no code with ours. `earlier` is queued by no client."""

    async def collect():
        client, seen = uuid.uuid4().hex, []
        async with aiohttp.ClientSession(server.url) as http, http.ws_connect(f"/ws?clientId={client}") as socket:
            assert not earlier or (await http.post("/prompt", json={"prompt": earlier})).ok
            assert (await http.post("/prompt", json={"prompt": graph, "client_id": client})).ok
            async for message in socket:
                binary = message.type == aiohttp.WSMsgType.BINARY
                event = {"type": "binary", "data": message.data} if binary else message.json()
                if event["type"] == "executing" and event["data"]["node"] is None:
                    return seen
                seen.append((event["type"], event["data"]))
                on_event(event["type"])

    return asyncio.run(asyncio.wait_for(collect(), 300))
