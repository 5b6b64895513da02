"""The nodes. Saved workflows store widget values by position, so inputs are only ever appended."""

from comfy_api.latest import ComfyExtension

from ..host import bridge
from ..host.api import convert, origins, routes
from . import aliases
from .fuse import SearFuseModel, SearFuseVAE
from .inspection import SearInspectModel
from .language import SearGenerateText, SearLoadLanguageModel
from .loaders import SearLoadDiffusionModel, SearLoadTextEncoder, SearLoadVAE
from .report import SearKernelReport
from .saving import SearCalibrate, SearImportance, SearSaveGGUF


class SearExtension(ComfyExtension):
    async def on_load(self) -> None:
        bridge.connect()
        routes.register()
        convert.register()
        aliases.register()
        for node in (*await self.get_node_list(), *aliases.ALIASES):
            origins.watch_node(node)

    async def get_node_list(self) -> list[type]:
        return [
            SearLoadDiffusionModel,
            SearLoadTextEncoder,
            SearLoadLanguageModel,
            SearLoadVAE,
            SearFuseVAE,
            SearFuseModel,
            SearKernelReport,
            SearInspectModel,
            SearSaveGGUF,
            SearCalibrate,
            SearImportance,
            SearGenerateText,
        ]
