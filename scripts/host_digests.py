"""Records the code that Sear's adapters mirror in the ComfyUI at COMFYUI_PATH, in host/fusion/known_digests.py.

    python scripts/host_digests.py

Run it only after the tests in tests/host/fusion have passed on that ComfyUI, and after reading what changed in the
functions that it prints: an unlisted patch point or child module no longer makes a block of known code step aside.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from comfy_sear.dispatch import Settings
from comfy_sear.headless.locate import import_comfyui

TARGET = Path(__file__).absolute().parent.parent / "host/fusion/known_digests.py"
HEAD = '''\
"""Digests of the functions in comfy.ldm that the adapters were tested on, from scripts/host_digests.py."""

KNOWN_DIGESTS: dict[str, tuple[str, ...]] = {
'''


def digests() -> Iterator[tuple[str, str]]:
    from comfy_sear.bench import miniatures, vaes
    from comfy_sear.host.fusion import dit, refusals, source, vae
    from comfy_sear.host.fusion.dit import blocks

    cpu, fusion = torch.device("cpu"), vae.Fusion(Settings())
    models = (dit.fuse(model.build(cpu)) for model in miniatures.MODELS.values())
    fused = [(patcher, patcher.object_patches[blocks.KEY].replacements) for patcher in models]
    for patcher in (vae.fuse(vaes.build(family, True), fusion).patcher for family in vaes.FAMILIES.values()):
        fused.append((patcher, [patch.replacement for patch in patcher.object_patches.values()]))
    for patcher, replacements in fused:
        for replacement in replacements:
            survey = refusals.survey(patcher.model.get_submodule(replacement.path), replacement)
            assert not isinstance(survey, str), survey
            # A full-size model may hold classes that its miniature does not.
            classes = frozenset((*map(type, survey.modules[1:]), *(replacement.known or ())))
            yield from source.read(replacement.expected, replacement.method, classes).digests.items()


def main() -> None:
    with tempfile.TemporaryDirectory() as base:
        import_comfyui(Path(base))
        from comfy_sear.host.fusion.known_digests import KNOWN_DIGESTS

        known = dict(KNOWN_DIGESTS)
        for name, digest in digests():
            if digest not in known.get(name, ()):
                known[name] = (*known.get(name, ()), digest)
                print(name)
    rows = (f"    {name!r}: {each!r},\n".replace("'", '"') for name, each in sorted(known.items()))
    TARGET.write_text(f"{HEAD}{''.join(rows)}}}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
