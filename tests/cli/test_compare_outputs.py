"""The PSNR of each kind of output, against scikit-image's."""

import json

import av
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from comfy_sear.cli.compare.outputs import Output, counterparts, difference, outputs_in
from comfy_sear.cli.compare.sheet import _still

RANDOM = np.random.default_rng(0)
FRAMES = RANDOM.integers(8, 240, (3, 16, 24, 3), dtype=np.uint8)
NOISY = FRAMES + RANDOM.integers(0, 8, FRAMES.shape, dtype=np.uint8)
SOUND = RANDOM.integers(-9000, 9000, (1, 5000), dtype=np.int16)


def animation(path, frames):
    first, *rest = map(Image.fromarray, frames)
    first.save(path.with_suffix(".webp"), save_all=True, append_images=rest, lossless=True)
    return path.with_suffix(".webp")


def clip(path, frames, sound=SOUND):
    with av.open(str(path.with_suffix(".mkv")), "w") as file:
        video = file.add_stream("ffv1", rate=8, width=frames.shape[2], height=frames.shape[1], pix_fmt="bgr0")
        audio = file.add_stream("flac", rate=8000, layout="mono")
        for frame in (*(av.VideoFrame.from_ndarray(each, format="rgb24") for each in frames), None):
            file.mux(video.encode(frame))
        samples = av.AudioFrame.from_ndarray(sound, format="s16", layout="mono")
        samples.sample_rate, samples.pts = 8000, 0
        file.mux([*audio.encode(samples), *audio.encode(None)])
    return path.with_suffix(".mkv")


def latent(path, values):
    safetensors.torch.save_file({"latent_tensor": torch.tensor(values).float()}, path.with_suffix(".latent"))
    return path.with_suffix(".latent")


def made(folder, save, *content):
    (folder / "sub").mkdir(parents=True)
    file = {"filename": save(folder / "sub/a", *content).name, "subfolder": "sub", "type": "output"}
    (folder / "outputs.json").write_text(json.dumps({"9": {"images": [file]}}))
    return outputs_in(folder, {})


@pytest.mark.parametrize("save", [animation, clip, latent])
def test_every_frame_counts(save, tmp_path):
    cases = {"first": FRAMES, "same": FRAMES, "noisy": NOISY, "short": FRAMES[:2], "narrow": FRAMES[:, :, :16].copy()}
    first, *others = (made(tmp_path / name, save, frames)[0] for name, frames in cases.items())
    same, noisy, short, narrow = (difference(first, other) for other in others)
    peak = int(np.ptp(FRAMES)) if save is latent else 255
    assert noisy.psnr == pytest.approx(peak_signal_noise_ratio(FRAMES, NOISY, data_range=peak))
    assert list(map(str, (same, short, narrow))) == ["identical", "other size", "other size"]


def deep(path, values, codec, layout):
    """As Save Image (Advanced) writes it."""
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width = values.shape[:2]
    encoder.pix_fmt = {"rgb48le": "rgb48be", "rgba64le": "rgba64be"}.get(layout, layout)
    frame = av.VideoFrame.from_ndarray(values, format=layout).reformat(format=encoder.pix_fmt)
    path.with_suffix(f".{codec}").write_bytes(b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)])))
    return path.with_suffix(f".{codec}")


@pytest.mark.parametrize(
    "codec, layout, channels",
    [("png", "rgb48le", 3), ("png", "rgba64le", 4), ("exr", "gbrpf32le", 3), ("exr", "gbrapf32le", 4)],
)
def test_every_bit_of_a_deep_picture_counts(codec, layout, channels, tmp_path):
    values = RANDOM.integers(0, 255, (16, 24, channels), dtype=np.uint16) * 256 + 64
    pair, peak = [values, values + 3], 65535
    if codec == "exr":  # with highlights above 1
        pair, peak = [np.float32(each / 30000) for each in pair], 1
    (first,), (other,) = (made(tmp_path / str(at), deep, each, codec, layout) for at, each in enumerate(pair))
    expected = peak_signal_noise_ratio(*pair, data_range=peak)
    assert first.kind == "picture" and difference(first, other).psnr == pytest.approx(expected)
    shown = np.asarray(_still(first))[..., :channels]
    assert np.abs(shown - np.minimum(pair[0] / peak, 1) * 255).max() <= 0.501


def test_a_step_in_the_tenth_bit_of_a_video_counts(tmp_path):
    def ten_bits(path, level):
        with av.open(str(path.with_suffix(".mkv")), "w") as file:
            video = file.add_stream("ffv1", rate=8, width=16, height=16, pix_fmt="gbrp10le")
            frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), level, np.uint16), format="gbrp10le")
            file.mux([*video.encode(frame), *video.encode(None)])
        return path.with_suffix(".mkv")

    (first,), (other,) = (made(tmp_path / str(level), ten_bits, level) for level in (400, 401))
    assert difference(first, other).psnr == pytest.approx(20 * np.log10(1023), abs=0.2)


def test_a_videos_sound_has_its_own_figure(tmp_path):
    first, other = made(tmp_path / "a", clip, FRAMES), made(tmp_path / "b", clip, FRAMES, SOUND // 2)
    video, sound = map(difference, first, other)
    assert [each.kind for each in first] == ["video", "sound"] and video.verdict == "identical"
    assert sound.psnr == pytest.approx(peak_signal_noise_ratio(SOUND, SOUND // 2, data_range=2**16))


def test_a_latent_of_nans_and_a_damaged_picture_get_no_figure(tmp_path):
    (good,), (bad,) = made(tmp_path / "a", latent, FRAMES), made(tmp_path / "b", latent, FRAMES * np.nan)
    assert str(difference(good, bad)) == "not finite"
    (good,), (bad,) = made(tmp_path / "c", animation, FRAMES), made(tmp_path / "d", animation, FRAMES)
    bad.path.write_bytes(b"RIFF")
    assert str(difference(good, bad)) == "unreadable"


def test_texts_are_compared_but_the_kernel_report_is_not(tmp_path):
    (tmp_path / "outputs.json").write_text(json.dumps({"10": {"text": ["a", "b"]}, "2": {"text": ["{}"]}}))
    first, second = outputs_in(tmp_path, {"2": {"class_type": "SearKernelReport"}})
    assert [str(difference(first, other)) for other in (first, second, None)] == ["identical", "differs", "missing"]


def test_outputs_pair_by_node_and_then_by_kind():
    saved, sound, text = Output("9", "picture", 1), Output("9", "sound", 1), Output("5", "text", 1)
    preview, other_sound = Output("3", "picture", 1), Output("40", "sound", 1)
    assert counterparts([saved, sound, text], [preview, saved, other_sound]) == [saved, other_sound, None]
