import pytest

from comfy_sear.bench import models, weights
from support.workflows import ProbedServer, flatten, node, sampler


@pytest.mark.gpu
def test_it_counts_what_dynamic_vram_could_release_and_logs_nothing(tmp_path):
    server = ProbedServer(tmp_path)
    weights.write_gguf(server.place("diffusion_models", "flux.gguf"), models.flux(True), "Q8_0")
    model = node("SearLoadDiffusionModel", unet_name="flux.gguf")
    blank = node("EmptySD3LatentImage", width=64, height=64, batch_size=1)
    latent = sampler(model, models.MINIATURE_TEXT_WIDTH, blank, steps=1)
    graph, (end,) = flatten(node("ScratchBudget", model=model, after=latent))
    with server:
        ours, hosts = server.run(graph)[end]["releasable"]
    assert ours == hosts > 0
    assert "pin_count" not in server.log.read_text(encoding="utf-8")
