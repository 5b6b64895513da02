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
