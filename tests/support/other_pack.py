"""Nodes as other packs have them: a loader of their own, a LoRA loader, and a loader with a type of its own."""

import folder_paths
import nodes


class TheirLoader:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"file": (folder_paths.get_filename_list("diffusion_models"),)}}

    def load(self, file):
        return nodes.UNETLoader().load_unet(file, "default")


class TheirLora(nodes.LoraLoaderModelOnly):
    pass


class TheirWrapper(TheirLoader):
    RETURN_TYPES = ("THEIR_MODEL",)


class TheirName:
    RETURN_TYPES = ("*",)
    FUNCTION = "name"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"text": ("STRING", {})}}

    def name(self, text):
        return (text,)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (TheirLoader, TheirLora, TheirWrapper, TheirName)}
