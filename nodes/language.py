from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..dispatch import Settings
from ..fused.token.sample import Sampling
from ..host import folders, stamps
from ..host.generation.writer import Writer
from ..host.load.language import LanguageClip
from ..ops.prism import DECODES
from .inputs import CATEGORY, NONE, Files, kernel_inputs

STOCK_SAMPLING = Sampling(top_k=64, top_p=0.95, min_p=0.05, repetition_penalty=1.05)  # Generate Text's defaults


class SearLoadLanguageModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SearLoadLanguageModel",
            display_name="Sear Load Language Model",
            category=CATEGORY,
            description="Loads a GGUF Llama, Mistral, Qwen, Gemma or Bonsai model for the Generate Text node.",
            search_aliases=[
                "gguf",
                "llm",
                "bonsai",
                "llama",
                "qwen",
                "gemma",
                "vlm",
                "caption",
                "text generation",
                "prompt enhancer",
            ],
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
                io.Combo.Input(
                    "mmproj",
                    options=Files([NONE, *folders.names(folders.language_models())]),
                    default=NONE,
                    optional=True,
                    tooltip="The vision sidecar, for images. At none, Sear takes one that fits from the same folder.",
                ),
            ],
            outputs=[io.Clip.Output(tooltip="For Generate Text only. It cannot encode prompts.")],
        )

    @classmethod
    def fingerprint_inputs(cls, model_name: str | None = None, mmproj: str | None = NONE, **_: Any) -> Any:
        return [stamps.of_input(folders.language_models(), name) for name in (model_name, mmproj)]

    @classmethod
    def execute(
        cls, model_name: str, decode: str = "auto", precision: str = "fast", backend: str = "auto", mmproj: str = NONE
    ) -> io.NodeOutput:
        path = stamps.loading(folders.language_models(), model_name)
        sidecar = None if mmproj == NONE else stamps.loading(folders.language_models(), mmproj)
        return io.NodeOutput(LanguageClip(path, decode, Settings(precision, backend), sidecar))


class SearGenerateText(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def text(name: str, tooltip: str, optional: bool = True) -> Any:
            return io.String.Input(
                name, multiline=True, dynamic_prompts=False, default="", optional=optional, tooltip=tooltip
            )

        return io.Schema(
            node_id="SearGenerateText",
            display_name="Sear Generate Text",
            category=CATEGORY,
            description="Writes text, a caption for each image, or JSON that always fits a schema.",
            search_aliases=["llm", "vlm", "caption", "json", "structured output", "system prompt"],
            inputs=[
                io.Clip.Input("clip", tooltip="From Sear Load Language Model, or a text encoder that can write."),
                text("prompt", "The question or the task.", optional=False),
                text("system_prompt", "How the model is to behave."),
                io.Image.Input("image", optional=True, tooltip="Each image of a batch gets a text of its own."),
                text("json_schema", "A JSON schema that the text will satisfy. Say in the prompt too what you want."),
                text("stop", "The text ends before any of these, one on each line. Write \\n for a line break."),
                io.Int.Input(
                    "max_length", default=512, min=1, max=32768, optional=True, tooltip="The most tokens to write."
                ),
                io.Float.Input(
                    "temperature",
                    default=0.7,
                    min=0.0,
                    max=2.0,
                    step=0.01,
                    optional=True,
                    tooltip="Higher is more varied. 0 always takes the likeliest token.",
                ),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=2**64 - 1,
                    control_after_generate=True,
                    optional=True,
                    tooltip="The same seed gives the same text.",
                ),
            ],
            outputs=[io.String.Output(is_output_list=True, tooltip="The text, or one for each image.")],
        )

    @classmethod
    def execute(
        cls, clip: Any, prompt: str, system_prompt: str = "", image: Tensor | None = None, json_schema: str = "",
        stop: str = "", max_length: int = 512, temperature: float = 0.7, seed: int = 0,
    ) -> io.NodeOutput:  # fmt: skip
        clip = clip if isinstance(clip, LanguageClip) else Writer(clip)
        stops, schema = [line.replace("\\n", "\n") for line in stop.splitlines() if line], json_schema.strip()
        if stops and schema:
            raise ValueError("A stop string could cut the JSON short: leave stop or json_schema empty.")
        sampling = STOCK_SAMPLING._replace(temperature=temperature) if temperature > 0 else Sampling()
        prompts = (
            clip.tokenize(prompt, system_prompt=system_prompt, image=each)
            for each in ([None] if image is None else image)
        )
        return io.NodeOutput([clip.write(tokens, max_length, sampling, seed, stops, schema) for tokens in prompts])
