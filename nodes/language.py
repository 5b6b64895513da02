from typing import Any

from comfy_api.latest import io

from ..dispatch import Settings
from ..host import folders, stamps
from ..host.load.language import LanguageClip
from ..ops.prism import DECODES
from .inputs import CATEGORY, Files, kernel_inputs


class SearLoadLanguageModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SearLoadLanguageModel",
            display_name="Sear Load Language Model",
            category=CATEGORY,
            description="Loads a GGUF Llama, Qwen or Bonsai model for the Generate Text node.",
            search_aliases=["gguf", "llm", "bonsai", "llama", "qwen", "text generation", "prompt enhancer"],
            inputs=[
                io.Combo.Input(
                    "model_name",
                    options=Files(folders.names(folders.language_models())),
                    tooltip="A GGUF file in models/text_encoders or models/LLM.",
                ),
                io.Combo.Input(
                    "decode",
                    options=list(DECODES),
                    default="auto",
                    optional=True,
                    tooltip="Leave it at auto. The rest force a kernel for Bonsai 2, and never change the text.",
                ),
                *kernel_inputs(
                    "fast: 16 bits where that is quicker. strict: float32, which takes more VRAM.", default="fast"
                ),
            ],
            outputs=[io.Clip.Output(tooltip="For Generate Text only. It cannot encode prompts.")],
        )

    @classmethod
    def fingerprint_inputs(cls, model_name: str | None = None, **_: Any) -> Any:
        return stamps.of_input(folders.language_models(), model_name)

    @classmethod
    def execute(
        cls, model_name: str, decode: str = "auto", precision: str = "fast", backend: str = "auto"
    ) -> io.NodeOutput:
        path = stamps.loading(folders.language_models(), model_name)
        return io.NodeOutput(LanguageClip(path, decode, Settings(precision, backend)))
