from typing import Any

from comfy_api.latest import io

from ..dispatch import Settings
from ..host.vae import Fusion, fuse
from .inputs import CATEGORY, kernel_inputs


class SearFuseVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SearFuseVAE",
            display_name="Sear Fuse VAE",
            category=CATEGORY,
            description="Runs a MiniMax H3 VAE on fused kernels. Other VAEs pass through unchanged.",
            inputs=[
                io.Vae.Input("vae", tooltip="Left as it is; the output shares its weights."),
                io.Boolean.Input("norm", default=True, optional=True, tooltip="Fuse norm, SiLU and padding."),
                io.Boolean.Input("conv", default=True, optional=True, tooltip="Fuse convolution, bias and residual."),
                io.Boolean.Input("rope", default=True, optional=True, tooltip="Fuse the decoder's q/k norm and RoPE."),
                *kernel_inputs(),
            ],
            outputs=[io.Vae.Output()],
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
