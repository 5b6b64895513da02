"""The loaders of ComfyUI and ComfyUI-GGUF, and what takes the place of each."""

from dataclasses import dataclass, field

MODEL, ENCODER, VAE = "SearLoadDiffusionModel", "SearLoadTextEncoder", "SearLoadVAE"
TITLES = {
    MODEL: "Sear Load Diffusion Model",
    ENCODER: "Sear Load Text Encoder",
    VAE: "Sear Load VAE",
    "SearFuseModel": "Sear Fuse Model",
    "SearFuseVAE": "Sear Fuse VAE",
}
FOLDERS = {MODEL: "diffusion_models", ENCODER: "text_encoders", VAE: "vae"}
# By the type of a link: the node that fuses it, and that node's input.
FUSE_NODES = {"MODEL": ("SearFuseModel", "model"), "VAE": ("SearFuseVAE", "vae")}
# The inputs for which a GGUF file is offered. A GGUF VAE would save no VRAM.
GGUF_INPUTS = {MODEL: ["unet_name"], ENCODER: [f"clip_name{i}" for i in (1, 2, 3, 4)]}


@dataclass(frozen=True)
class Swap:
    type: str
    files: dict[str, tuple[str, str]]  # by old input: the new one, and the folder that the old node reads
    carried: tuple[str, ...] = ()  # inputs that keep their names
    fixed: dict[str, str] = field(default_factory=dict)
    dropped: tuple[str, ...] = ()  # they have no effect in Sear

    @property
    def inputs(self) -> dict[str, str]:
        return {old: new for old, (new, _) in self.files.items()} | {name: name for name in self.carried}


def _encoders(suffix: str, folder: str) -> dict[str, Swap]:
    def files(count: int) -> dict[str, tuple[str, str]]:
        return {name: (name, folder) for name in GGUF_INPUTS[ENCODER][:count]}

    return {
        f"CLIPLoader{suffix}": Swap(ENCODER, {"clip_name": ("clip_name1", folder)}, ("type", "device")),
        f"DualCLIPLoader{suffix}": Swap(ENCODER, files(2), ("type", "device")),
        f"TripleCLIPLoader{suffix}": Swap(ENCODER, files(3), fixed={"type": "sd3"}),
        f"QuadrupleCLIPLoader{suffix}": Swap(ENCODER, files(4), fixed={"type": "hidream"}),
    }


_UNET_GGUF = {"unet_name": ("unet_name", "unet_gguf")}
SWAPS = {
    "UNETLoader": Swap(MODEL, {"unet_name": ("unet_name", "diffusion_models")}, ("weight_dtype",)),
    "UnetLoaderGGUF": Swap(MODEL, _UNET_GGUF),
    "UnetLoaderGGUFAdvanced": Swap(MODEL, _UNET_GGUF, dropped=("dequant_dtype", "patch_dtype", "patch_on_device")),
    **_encoders("", "text_encoders"),
    **_encoders("GGUF", "clip_gguf"),
    "LTXAVTextEncoderLoader": Swap(
        ENCODER,
        {"text_encoder": ("clip_name1", "text_encoders"), "ckpt_name": ("clip_name2", "checkpoints")},
        ("device",),
        {"type": "ltxv"},
    ),
    "VAELoader": Swap(VAE, {"vae_name": ("vae_name", "vae")}),
}
CHECKPOINTS = (
    *("CheckpointLoaderSimple", "CheckpointLoader", "ImageOnlyCheckpointLoader"),
    *("unCLIPCheckpointLoader", "DiffusersLoader"),
)
AUDIO_VAE = "LTXVAudioVAELoader"
# An API workflow states no types. These are the outputs that a stock or ComfyUI-GGUF loader could have fused.
OUTPUT_TYPES = {
    **{name: {0: "MODEL", 2: "VAE"} for name in CHECKPOINTS},
    **{name: {0: "MODEL"} for name, swap in SWAPS.items() if swap.type == MODEL},
    **{name: {0: "VAE"} for name in ("VAELoader", AUDIO_VAE)},
}
