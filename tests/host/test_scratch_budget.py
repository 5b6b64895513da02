import pytest

from comfy_sear.bench import models, weights
from comfy_sear.bench.streamed import NODES
from comfy_sear.host.server import Server
from support import ROOT
from support.workflows import flatten, node


@pytest.mark.gpu
def test_it_counts_what_dynamic_vram_could_release_and_logs_nothing(tmp_path):
    shapes, folder = models.flux(True), tmp_path / "models/diffusion_models"
    folder.mkdir(parents=True)
    weights.write_gguf(folder / "flux.gguf", shapes, "Q8_0")
    model = node("SearLoadDiffusionModel", unet_name="flux.gguf")
    text = node("SearBenchConditioning", width=shapes["txt_in.weight"][1])
    blank = node("EmptySD3LatentImage", width=64, height=64, batch_size=1)
    options = {"seed": 3, "steps": 1, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    latent = node("KSampler", model=model, positive=text, negative=text, latent_image=blank, **options)
    graph, (end,) = flatten(node("ScratchBudget", model=model, after=latent))
    with Server(tmp_path, extra_nodes=[NODES, ROOT / "tests/support/budget_node.py"]) as server:
        ours, hosts = server.run(graph)[end]["releasable"]
    assert ours == hosts > 0
    assert "pin_count" not in server.log.read_text(encoding="utf-8")
