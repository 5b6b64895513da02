"""Every family of VAE against stock ComfyUI."""

import dataclasses
import functools
import json

import comfy.ldm.lightricks.vae.causal_video_autoencoder as ltx
import pytest
import torch

from comfy_sear.bench import measure, vaes
from comfy_sear.host.fusion import source
from comfy_sear.host.fusion.vae import network
from support import DEVICE, assert_triton_ran, error, ops, slow
from support.vaes import assert_within_strict, calls, decoded, fused, miniature, notes, photograph

pytestmark = pytest.mark.usefixtures("exact_float32")
FAMILIES = list(vaes.FAMILIES)
VIDEO = [name for name, family in vaes.FAMILIES.items() if family.size[0] > 1]


def round_trip(stock, pixels):
    latent = stock.encode(pixels)
    return latent, decoded(stock, latent)


def assert_matches(stock, ours, pixels, expected=None):
    latent, images = expected or round_trip(stock, pixels)
    assert error(ours.encode(pixels), latent) < 1e-4
    encoding = calls()
    assert error(decoded(ours, latent), images) < 1e-4
    assert not notes("passed through") and calls() > encoding > 0
    return latent


def chunk_ltx(monkeypatch, size):
    for name in ("MIN_CHUNK_SIZE", "MAX_CHUNK_SIZE"):
        monkeypatch.setattr(ltx, name, size)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_image_of_an_odd_size_and_a_batch(family):
    stock = miniature(family)
    ours = fused(stock)
    latent = assert_matches(stock, ours, photograph(1, 70, 101))
    batch = torch.cat([latent, latent.flip(-1)])
    if family != "ltx":  # whose timestep embedding the host only makes for one clip
        assert error(decoded(ours, batch), decoded(stock, batch)) < 1e-4


SD_15 = {"decoder.conv_in.weight": (512, 4, 3, 3), "post_quant_conv.weight": (4, 4)}
# A family, and the shapes from which the host's loader builds another member of it.
RELATIVES = {
    "SD 1.5 and SDXL": ("sd", {**vaes.FAMILIES["sd"].hints, **SD_15}),
    "the x4 upscaler": ("sd", SD_15),
    "Wan with alpha": (
        "wan2.1",
        {**vaes.FAMILIES["wan2.1"].hints, "encoder.conv1.weight": (96, 4), "decoder.head.2.weight": (4,)},
    ),
    "Wan with an upscaling head": ("wan2.1", {**vaes.FAMILIES["wan2.1"].hints, "decoder.head.2.weight": (12,)}),
}


def relative(family, hints):
    return vaes.build(dataclasses.replace(vaes.FAMILIES[family], hints=hints), True, torch.float32)


@pytest.mark.parametrize("name", RELATIVES)
def test_other_members_of_a_family(name):
    stock = relative(*RELATIVES[name])
    assert_matches(stock, fused(stock), photograph(5, 32, 48))


def test_svd_has_its_encoder_fused_and_keeps_its_own_decoder():
    stock, pixels = relative("sd", {"decoder.mid.block_1.mix_factor": (1,)}), photograph(3, 32, 32)
    ours, latent = fused(stock), stock.encode(pixels)
    assert error(ours.encode(pixels), latent) < 1e-4 and calls()
    assert torch.equal(ours.decode(latent), stock.decode(latent)) and list(notes("passed through")) == ["decoder"]


@pytest.fixture(scope="module")
def round_trips():
    """Stock's, by family. Only LTX's depends on the size of a chunk."""
    return {}


@pytest.mark.parametrize("chunk_bytes", [1, 150_000, slow(1 << 30)], ids=["frame by frame", "uneven chunks", "whole"])
@pytest.mark.parametrize("family", VIDEO)
def test_a_clip_across_chunk_boundaries(family, chunk_bytes, round_trips, monkeypatch):
    monkeypatch.setattr(network, "CHUNK_BYTES", chunk_bytes)
    chunk_ltx(monkeypatch, max(chunk_bytes // 8, 1))
    stock, side = miniature(family), 64 if family == "ltx" else 32
    ours, clip = fused(stock), photograph(27, side, side + side // 2)
    if family == "ltx" or family not in round_trips:
        round_trips[family] = round_trip(stock, clip)
    assert_matches(stock, ours, clip, round_trips[family])


@pytest.mark.parametrize("family", [name for name in VIDEO if name != "ltx"])
def test_a_batch_of_clips_with_an_even_number_of_latent_frames(family, monkeypatch):
    monkeypatch.setattr(network, "CHUNK_BYTES", 100_000)
    stock = miniature(family)
    stock.crop_input = False  # which would crop a batch's time axis as if it were space
    ours, clip = fused(stock), photograph(13, 32, 32)
    clips = torch.stack([clip, clip.flip(0)])
    latent = stock.encode(clips)
    assert len(latent) == 2 and error(ours.encode(clips), latent) < 1e-4
    assert error(ours.decode(latent[:, :, :4]), stock.decode(latent[:, :, :4])) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("family", VIDEO)
def test_work_and_memory_grow_no_faster_than_the_frames(family, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    monkeypatch.setattr(network, "CHUNK_BYTES", 1 << 20)
    ours, costs = fused(miniature(family, torch.bfloat16)), []
    for frames in (73, 73, 289):  # the first run verifies the kernels
        before, clip = calls(), photograph(frames, 128, 128)
        costs.append((measure.with_peak(functools.partial(round_trip, ours, clip))[1], calls() - before))
    assert all(0 < long < 4.4 * short for short, long in zip(*costs[1:], strict=True)), costs


LTX_2 = {  # its decoder has no timestep, and the kinds of upsampling that later files name
    "timestep_conditioning": False,
    "spatial_padding_mode": "zeros",
    "decoder_blocks": [
        ["res_x", 1],
        ["compress_space", {"multiplier": 2}],
        ["compress_time", {"multiplier": 2}],
        ["res_x", 1],
        ["compress_all", {"multiplier": 1}],
        ["compress_all", {"multiplier": 2}],
        ["res_x", 1],
    ],
}


@pytest.mark.parametrize(
    "version, changes, chunk_bytes",
    [(0, {}, 1), (1, {}, 1 << 30), (1, {}, 30_000), (1, {}, 1), (2, {"causal_decoder": True}, 1), (2, LTX_2, 1)],
    ids=["0.9", "0.9.1, with injected noise", "the same in chunks", "the same by frames", "causal", "2"],
)
def test_the_other_versions_of_ltx(version, changes, chunk_bytes, monkeypatch):
    chunk_ltx(monkeypatch, chunk_bytes)
    config = {**ltx.VideoVAE.get_default_config(None, version), **changes}
    family = dataclasses.replace(vaes.FAMILIES["ltx"], metadata={"config": json.dumps({"vae": config})})
    stock = vaes.build(family, True, torch.float32)
    ours = fused(stock)
    latent = assert_matches(stock, ours, photograph(17, 64, 64))
    if not stock.first_stage_model.timestep_conditioning:
        batch = torch.cat([latent, latent.flip(-1)])
        assert error(ours.decode(batch), stock.decode(batch)) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tiled_entry_points(family):
    stock = miniature(family)
    ours, ratio = fused(stock), stock.spacial_compression_decode()
    pixels = photograph(1 if family not in VIDEO else 5 if "hunyuan" in family else 9, 4 * ratio, 7 * ratio)
    options = {"tile_x": 4 * ratio, "tile_y": 4 * ratio, "overlap": ratio}
    latent = stock.encode_tiled(pixels, **options)
    assert error(ours.encode_tiled(pixels, **options), latent) < 1e-4
    encoding, options = calls(), {"tile_x": 4, "tile_y": 4, "overlap": 1}
    expected = decoded(stock, latent, "decode_tiled", **options)
    assert error(decoded(ours, latent, "decode_tiled", **options), expected) < 1e-4
    assert calls() > encoding > 0


@pytest.mark.parametrize("family, size", [("h3", (1, 32, 32)), slow("wan2.1", (5, 8, 16))])
def test_the_triton_kernels_stay_within_strict(family, size, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    half = miniature(family, torch.float16)
    assert_within_strict(miniature(family), half, fused(half, "triton"), photograph(*size))
    assert_triton_ran([op for op in ops() if op["op"] != "attention"])  # which has no exact Triton kernel


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_full_size_stays_within_strict_on_a_photograph(family):
    exact, half = (vaes.build(vaes.FAMILIES[family], False, dtype, DEVICE) for dtype in (torch.float32, None))
    for frames in (22, 1) if family in VIDEO else (2,):
        assert_within_strict(exact, half, fused(half, "triton"), photograph(frames, 256, 384))
    assert_triton_ran([op for op in measure.ops_used(DEVICE) if op["op"] not in ("attention", "dense")])


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_full_size_passes_its_trials_and_is_timed_against_code_that_it_does_not_know(family, monkeypatch, tmp_path):
    monkeypatch.setattr(source, "KNOWN_DIGESTS", {})
    monkeypatch.setattr(source, "_traced", {})
    stock = vaes.build(vaes.FAMILIES[family], False, None, DEVICE)
    stock.first_stage_model.decode_noise_scale = 0  # LTX's
    ours, pixels = fused(stock), photograph(*((9, 384, 384) if family in VIDEO else (1, 768, 768)))
    latent = stock.encode(pixels)
    assert error(ours.encode(pixels), latent) < 0.03 and error(ours.decode(latent), stock.decode(latent)) < 0.03
    races = [json.loads(path.read_bytes()) for path in tmp_path.glob("choices/*/vae-*.json")]
    print(*((race["key"]["bucket"], [each["us"] for each in race["candidates"]]) for race in races), sep="\n")
    assert len(races) >= 2 and not notes("passed through")
