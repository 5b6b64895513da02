from typing import Any

from comfy_api.latest import io

from ..dispatch import Settings
from ..host.fusion import dit
from ..host.fusion.vae import Fusion, fuse
from .inputs import CATEGORY, kernel_inputs


class SearFuseVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SearFuseVAE",
            display_name="Sear Fuse VAE",
            category=CATEGORY,
            description="Runs an SD, Flux, Wan, Hunyuan Video, LTX or H3 VAE on fused kernels. Others pass through.",
            search_aliases=["fast vae", "speed up vae", "optimize vae", "fused vae", "triton"],
            inputs=[
                io.Vae.Input("vae", tooltip="Left as it is; the output shares its weights."),
                io.Boolean.Input("norm", default=True, optional=True, tooltip="Fuse norm, SiLU and padding."),
                io.Boolean.Input("conv", default=True, optional=True, tooltip="Fuse convolution, bias and residual."),
                io.Boolean.Input("rope", default=True, optional=True, tooltip="Fuse H3's q/k norm and RoPE."),
                *kernel_inputs(),
            ],
            outputs=[io.Vae.Output(tooltip="For VAE Decode and VAE Encode.")],
        )

    @classmethod
    def execute(
        cls,
        vae: Any,
        norm: bool = True,
        conv: bool = True,
        rope: bool = True,
        precision: str = "strict",
        backend: str = "auto",
    ) -> io.NodeOutput:
        return io.NodeOutput(fuse(vae, Fusion(Settings(precision, backend), norm, conv, rope)))


class SearFuseModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SearFuseModel",
            display_name="Sear Fuse Model",
            category=CATEGORY,
            description="Fuses the norms and RoPE of a Flux, Chroma, Hunyuan Video, Qwen-Image, Wan or LTX model.",
            search_aliases=["speed up model", "optimize model", "fused kernels", "rope", "triton"],
            inputs=[
                io.Model.Input("model", tooltip="Dense or GGUF. Left as it is; the output shares its weights."),
                io.Boolean.Input("rope", default=True, optional=True, tooltip="Fuse the q/k norms and RoPE."),
                io.Boolean.Input(
                    "elementwise", default=True, optional=True, tooltip="Fuse residuals, layer norms and modulation."
                ),
                *kernel_inputs(inherit=dit.INHERIT),
            ],
            outputs=[io.Model.Output(tooltip="For a sampler, or for further LoRAs and patches.")],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        rope: bool = True,
        elementwise: bool = True,
        precision: str = dit.INHERIT,
        backend: str = "auto",
    ) -> io.NodeOutput:
        return io.NodeOutput(dit.fuse(model, rope, elementwise, precision, backend))
