import json
from typing import Any

from comfy_api.latest import io, ui

from ..fused.runtime import card
from ..gguf.inspection import inspect
from ..host import bridge, folders, stamps
from .inputs import CATEGORY


class SearInspectModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SearInspectModel",
            display_name="Sear Inspect Model",
            category=CATEGORY,
            search_aliases=["gguf info", "model info", "metadata", "quantization", "check file", "safetensors"],
            description="What a GGUF or safetensors file is, which node takes it, its need of VRAM, and any fault.",
            inputs=[
                io.Combo.Input(
                    "file_name",
                    options=folders.qualified_names(),
                    tooltip="The file, as folder/name. Its weights are not loaded.",
                )
            ],
            outputs=[io.String.Output(tooltip="The description, as JSON.")],
            is_output_node=True,
        )

    @classmethod
    def validate_inputs(cls, file_name: str | None = None) -> bool | str:
        try:
            return file_name is None or folders.check(*folders.split(file_name))
        except FileNotFoundError as error:
            return str(error)

    @classmethod
    def fingerprint_inputs(cls, file_name: str | None = None, **_: Any) -> Any:
        return stamps.of_input(*folders.split(file_name)) if file_name else float("nan")

    @classmethod
    def execute(cls, file_name: str) -> io.NodeOutput:
        folder, name = folders.split(file_name)
        report = inspect(folders.path(folder, name), folder, card.memory(bridge.device()))
        text = json.dumps(report, indent=2, ensure_ascii=False)
        return io.NodeOutput(text, ui=ui.PreviewText(text))
