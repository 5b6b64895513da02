import pytest
import safetensors.torch

from comfy_sear.bench import models, weights
from support import oracle_weights
from support.language import Sizes, miniature, tokenizer

try:
    from support import browser
except ModuleNotFoundError:  # test_browser.py is skipped, and says why
    browser = None


def write_markup_writer(folder):
    """A language model whose tokens, other than the bytes, are all markup."""
    ordinary, tokens = 257, tokenizer().convert_ids_to_tokens(range(Sizes.vocabulary))
    tokens[ordinary:-5] = [f"{browser.MARKUP}{n}".replace(" ", "Ġ") for n in range(len(tokens[ordinary:-5]))]
    metadata = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.merges": ["Ġ a"]}
    miniature(folder, "qwen3", name="writer.gguf", metadata=metadata, width=256, ffn=256, heads=2, layers=1)


# Playwright keeps an event loop running on this thread, which must not outlast the module.
@pytest.fixture(scope="module")
def visitor(module_folder):
    server = browser.BrowsedServer(module_folder("comfyui"))
    flux = server.folder("diffusion_models") / browser.MODEL
    weights.write_gguf(flux, models.flux(miniature=True), "Q4_K", browser.MARKUP)
    flux.with_name("cut.gguf").write_bytes(flux.read_bytes()[:100_000])
    safetensors.torch.save_file(oracle_weights(flux), flux.with_name(browser.DENSE_MODEL))
    write_markup_writer(server.folder("LLM"))
    with server, browser.browse(server) as ui:
        yield ui


@pytest.fixture(scope="module", params=["classic", "vue"])
def renderer(request, visitor):
    visitor.set("Comfy.VueNodes.Enabled", request.param == "vue")
    return request.param


@pytest.fixture
def ui(visitor, renderer):
    visitor.start_afresh()
    yield visitor
    complaints, visitor.complaints = visitor.complaints, []
    assert not complaints
