"""What Sear adds to ComfyUI's server: routes, websocket events and static files."""
