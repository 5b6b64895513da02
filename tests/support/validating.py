"""A route for the test server that validates a prompt as /prompt does, and does not queue it."""

import execution
from aiohttp import web
from server import PromptServer

NODE_CLASS_MAPPINGS = {}


@PromptServer.instance.routes.post("/validate")
async def validate(request):
    valid, error, _, by_node = await execution.validate_prompt("", await request.json(), None)
    faults = [
        [key, fault["type"], fault["extra_info"].get("input_name"), fault["details"]]
        for key, node in by_node.items()
        for fault in node["errors"]
    ]
    return web.json_response(faults or ([] if valid else [[None, error["type"], None, error["details"]]]))
