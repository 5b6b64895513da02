import logging
from pathlib import Path
from typing import Any

from comfy_api.latest import io, ui

from ..gguf.making import mixes
from ..host.api import events
from ..host.save import calibration, saving
from .inputs import CATEGORY

IMPORTANCE = io.Custom("SEAR_IMPORTANCE")
log = logging.getLogger("sear")


def _shown(text: str) -> Any:
    log.info("Sear: %s", text)
    events.show_text(text)
    return ui.PreviewText(text)


class SearSaveGGUF(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SearSaveGGUF",
            display_name="Sear Save GGUF",
            category=CATEGORY,
            description="Quantises a model, with its LoRAs and merges, into a GGUF file in models/diffusion_models.",
            search_aliases=["quantize", "convert to gguf", "save model", "export model", "bake lora", "merge"],
            inputs=[
                io.Model.Input("model", tooltip="Best from a bf16 or fp16 file. Its LoRAs and merges are applied."),
                io.Combo.Input(
                    "type", options=mixes.names(), default="Q4_K_M", tooltip="From the largest file to the smallest."
                ),
                io.String.Input(
                    "filename_prefix",
                    default="",
                    optional=True,
                    tooltip="The name, to which the type is added. Empty takes the model's. No file is replaced.",
                ),
                IMPORTANCE.Input(
                    "importance", optional=True, tooltip="From Sear Importance. It lowers the error at the same size."
                ),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model: Any, type: str, filename_prefix: str = "", importance: Any = None) -> io.NodeOutput:
        return io.NodeOutput(
            ui=_shown("\n".join(saving.save(model, type, filename_prefix.strip(), importance).lines()))
        )


class SearCalibrate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SearCalibrate",
            display_name="Sear Calibrate",
            category=CATEGORY,
            description="Returns a model that notes, as it samples, which inputs of each layer matter most.",
            search_aliases=["imatrix", "calibration", "importance matrix", "quantize"],
            inputs=[io.Model.Input("model", tooltip="The model that you will save, with its LoRAs.")],
            outputs=[io.Model.Output(tooltip="For one or more samplers, and for Sear Importance.")],
        )

    @classmethod
    def execute(cls, model: Any) -> io.NodeOutput:
        return io.NodeOutput(calibration.calibrating(model))


class SearImportance(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SearImportance",
            display_name="Sear Importance",
            category=CATEGORY,
            description="Hands what Sear Calibrate noted to Sear Save GGUF, and saves it as an imatrix file.",
            search_aliases=["imatrix", "calibration", "importance matrix", "quantize"],
            inputs=[
                io.Model.Input("model", tooltip="From Sear Calibrate."),
                io.AnyType.Input("after", tooltip="A result. Every sampler that it comes from counts."),
            ],
            outputs=[IMPORTANCE.Output(tooltip="For Sear Save GGUF.")],
            is_input_list=True,
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model: list[Any], after: list[Any]) -> io.NodeOutput:
        found = calibration.importance_of(model[0])
        name = Path(found.path).name
        return io.NodeOutput(found, ui=_shown(f"{len(found.layers)} layers, saved in output/importance/{name}"))
