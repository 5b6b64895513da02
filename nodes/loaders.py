from typing import Any

from comfy_api.latest import io

from ..dispatch import Settings
from ..host import folders, stamps
from ..host.fusion import dit
from ..host.fusion.vae import Fusion
from ..host.fusion.vae import fuse as fuse_vae
from ..host.load import diffusion, text_encoder
from ..host.load import vae as vae_loader
from . import aliases
from .inputs import CATEGORY, NONE, STRICT, VAE_PRECISION, Files, kernel_inputs


class SearLoadDiffusionModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SearLoadDiffusionModel",
            display_name="Sear Load Diffusion Model",
            category=CATEGORY,
            description="Loads a GGUF diffusion model, already fused. Its weights stay quantised, also with LoRAs.",
            search_aliases=[
                *("gguf", "unet loader", "load gguf model", "quantized model", "dit", "flux", "wan"),
                *aliases.names_for("MODEL"),
            ],
            inputs=[
                io.Combo.Input(
                    "unet_name",
                    options=Files(folders.loadable("diffusion_models")),
                    tooltip="A GGUF or safetensors file in models/diffusion_models, models/unet or models/checkpoints.",
                ),
                *kernel_inputs(f"{STRICT} fast: quicker on large pictures and video, with up to 3% error a layer."),
                io.Boolean.Input(
                    "fuse",
                    default=True,
                    optional=True,
                    tooltip="Speeds the model up as Sear Fuse Model does, unless backend is torch. Leave it on.",
                ),
                io.Combo.Input(
                    "weight_dtype",
                    options=list(diffusion.WEIGHT_DTYPES),
                    default="default",
                    optional=True,
                    tooltip="As in Load Diffusion Model: holds a safetensors file in fp8. No effect on a GGUF file.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="For a sampler or a LoRA loader. It needs no Sear Fuse Model.")],
        )

    @classmethod
    def fingerprint_inputs(cls, unet_name: str | None = None, **_: Any) -> Any:
        return stamps.of_input("diffusion_models", unet_name)

    @classmethod
    def execute(
        cls,
        unet_name: str,
        precision: str = "strict",
        backend: str = "auto",
        fuse: bool = True,
        weight_dtype: str = "default",
    ) -> io.NodeOutput:
        model = diffusion.load(
            stamps.loading("diffusion_models", unet_name), Settings(precision, backend), weight_dtype
        )
        return io.NodeOutput(dit.fuse_loaded(model) if fuse else model)


class SearLoadTextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = folders.loadable("text_encoders")

        def optional_file(name: str, tooltip: str) -> Any:
            return io.Combo.Input(name, options=Files([NONE, *files]), default=NONE, optional=True, tooltip=tooltip)

        return io.Schema(
            node_id="SearLoadTextEncoder",
            display_name="Sear Load Text Encoder",
            category=CATEGORY,
            description="Loads GGUF text encoders, alone or in any mix with safetensors ones.",
            search_aliases=[
                *("gguf", "clip loader", "dual clip loader", "load clip", "t5", "umt5", "qwen", "mmproj"),
                *aliases.names_for("CLIP"),
            ],
            inputs=[
                io.Combo.Input(
                    "clip_name1",
                    options=Files(files),
                    tooltip="A GGUF or safetensors file in models/text_encoders, models/clip or models/checkpoints.",
                ),
                io.Combo.Input(
                    "type",
                    options=text_encoder.types(),
                    tooltip="The diffusion model that the text is for, as in Load CLIP. Z-Image takes lumina2.",
                ),
                *(
                    optional_file(f"clip_name{i}", "A further encoder, if the type uses several. Their order is free.")
                    for i in (2, 3, 4)
                ),
                optional_file(
                    "mmproj",
                    "The vision sidecar, for images. At none, Sear takes one that fits from the encoder's folder.",
                ),
                io.Combo.Input(
                    "device",
                    options=["default", "cpu"],
                    default="default",
                    optional=True,
                    tooltip="cpu leaves the VRAM to the diffusion model, and encodes more slowly.",
                ),
                *kernel_inputs(f"{STRICT} fast: a GGUF encoder runs in bf16, with up to 2% error a layer."),
            ],
            outputs=[io.Clip.Output(tooltip="For CLIP Text Encode, a LoRA loader or Generate Text.")],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> Any:
        files = ("clip_name1", "clip_name2", "clip_name3", "clip_name4", "mmproj")
        return [stamps.of_input("text_encoders", inputs.get(name, NONE)) for name in files]

    @classmethod
    def execute(
        cls,
        clip_name1: str,
        type: str,
        clip_name2: str = NONE,
        clip_name3: str = NONE,
        clip_name4: str = NONE,
        mmproj: str = NONE,
        device: str = "default",
        precision: str = "strict",
        backend: str = "auto",
    ) -> io.NodeOutput:
        names = (clip_name1, clip_name2, clip_name3, clip_name4)
        paths = [stamps.loading("text_encoders", name) for name in names if name != NONE]
        sidecar = None if mmproj == NONE else stamps.loading("text_encoders", mmproj)
        return io.NodeOutput(text_encoder.load(paths, type, sidecar, device == "cpu", Settings(precision, backend)))


class SearLoadVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SearLoadVAE",
            display_name="Sear Load VAE",
            category=CATEGORY,
            description="Loads a GGUF or safetensors VAE in a chosen dtype, already fused.",
            search_aliases=["gguf", "vae loader", "fast vae", "fp16 vae", "audio vae"],
            inputs=[
                io.Combo.Input(
                    "vae_name",
                    options=Files([*folders.loadable("vae"), vae_loader.PIXEL_SPACE]),
                    tooltip="A GGUF or safetensors file in models/vae or models/checkpoints, or pixel_space for none.",
                ),
                io.Combo.Input(
                    "dtype",
                    options=list(vae_loader.DTYPES),
                    default="default",
                    optional=True,
                    tooltip="default is ComfyUI's choice. precision fast needs float16, in which some VAEs overflow.",
                ),
                *kernel_inputs(VAE_PRECISION),
                io.Combo.Input(
                    "part",
                    options=list(vae_loader.PARTS),
                    default="default",
                    optional=True,
                    tooltip="Leave it at default. audio takes the VAE for sound from an LTX 2 checkpoint.",
                ),
            ],
            outputs=[io.Vae.Output(tooltip="For VAE Decode and VAE Encode. It needs no Sear Fuse VAE.")],
        )

    @classmethod
    def fingerprint_inputs(cls, vae_name: str | None = None, **_: Any) -> Any:
        return stamps.of_input("vae", vae_name)

    @classmethod
    def execute(
        cls,
        vae_name: str,
        dtype: str = "default",
        precision: str = "strict",
        backend: str = "auto",
        part: str = "default",
    ) -> io.NodeOutput:
        if vae_name == vae_loader.PIXEL_SPACE:
            return io.NodeOutput(vae_loader.pixel_space(dtype))
        vae = vae_loader.load(stamps.loading("vae", vae_name), dtype, part)
        return io.NodeOutput(fuse_vae(vae, Fusion(Settings(precision, backend))))
