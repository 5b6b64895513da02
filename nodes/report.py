import json
from typing import Any

from comfy_api.latest import io, ui

from ..host import bridge
from ..host.api import prompts
from .inputs import CATEGORY


class SearKernelReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SearKernelReport",
            display_name="Sear Kernel Report",
            category=CATEGORY,
            search_aliases=["kernel report", "speed", "benchmark", "triton", "tuning", "profile", "diagnostics"],
            description="What this prompt took, what was fused, and which kernel ran each op.",
            inputs=[io.AnyType.Input("after", tooltip="Any result. The report is taken once that has been computed.")],
            outputs=[io.String.Output(tooltip="The report, as JSON.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> float:
        return float("nan")  # equal to nothing, so never cached

    @classmethod
    def execute(cls, after: Any) -> io.NodeOutput:
        prompts.follow()  # the host asks for no fingerprint where a prompt brings its own, as one from a PNG does
        text = json.dumps(bridge.report(), indent=2)
        return io.NodeOutput(text, ui=ui.PreviewText(text))
