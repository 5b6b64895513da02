from typing import Any

from comfy_api.latest import io

from ..dispatch import Settings
from ..host.fusion import dit
from ..host.fusion.vae import Fusion, fuse
from .inputs import CATEGORY, STRICT, VAE_PRECISION, kernel_inputs


class SearFuseVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SearFuseVAE",
            display_name="Sear Fuse VAE",
            category=CATEGORY,
            description="Speeds up an SD, Flux, Wan, Hunyuan Video, LTX or H3 VAE. Others pass through.",
            search_aliases=["fast vae", "speed up vae", "optimize vae", "fused vae", "triton"],
            inputs=[
                io.Vae.Input("vae", tooltip="Left as it is; the output shares its weights."),
                io.Boolean.Input("norm", default=True, optional=True, tooltip="Speeds up the norms. Leave it on."),
                io.Boolean.Input("conv", default=True, optional=True, tooltip="Speeds up convolutions. Leave it on."),
                io.Boolean.Input("rope", default=True, optional=True, tooltip="Speeds up H3's decoder. Leave it on."),
                *kernel_inputs(VAE_PRECISION),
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
            description="Speeds up a model from a stock loader, or changes the settings of one from Sear's.",
            search_aliases=["speed up model", "optimize model", "fused kernels", "rope", "triton", "attention"],
            inputs=[
                io.Model.Input("model", tooltip="GGUF or not. Left as it is; the output shares its weights."),
                io.Boolean.Input(
                    "rope", default=True, optional=True, tooltip="Speeds up the preparation for attention. Leave it on."
                ),
                io.Boolean.Input(
                    "elementwise", default=True, optional=True, tooltip="Speeds up norms and additions. Leave it on."
                ),
                *kernel_inputs(
                    f"For the whole model. inherit: as the input has it. {STRICT} "
                    "fast: quicker on large pictures and video, with up to 3% error a layer.",
                    inherit=dit.INHERIT,
                ),
                io.Boolean.Input("attention", default=True, optional=True, tooltip="Speeds up attention. Leave it on."),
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
        attention: bool = True,
    ) -> io.NodeOutput:
        return io.NodeOutput(dit.fuse(model, rope, elementwise, precision, backend, attention))
