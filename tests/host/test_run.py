"""`comfy-sear run --server`, against a real ComfyUI."""

import json
import os
import re
import signal
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import av
import pytest
import safetensors.torch
from PIL import Image

from comfy_sear.cli import main
from comfy_sear.cli.progress import Progress
from support.generation import text_node
from support.language import miniature
from support.running import (
    CONTROLS,
    ESCAPED,
    FIRST_SAVER,
    act,
    command,
    files,
    is_text,
    listed,
    picture,
    reached,
    results,
    shown,
    two_savers,
    until,
    visitors,
    write,
)
from support.workflows import node

posix = pytest.mark.skipif(os.name == "nt", reason="Windows sends Ctrl-C to a whole console")


@pytest.fixture
def run(server, tmp_path, capsys):
    def run(*arguments, status=0):
        result = main(["run", *arguments, "--server", server.url + "/", "--out", str(tmp_path / "out")])
        captured = capsys.readouterr()
        assert result == status, captured.err
        return captured

    return run


def queued(server, kind):
    return [item[1] for item in server.request("/queue")[f"queue_{kind}"]]


def test_every_kind_of_output_is_saved_also_from_the_cache(run, server, tmp_path):
    name, journal = uuid.uuid4().hex, tmp_path / "journal"
    workflow = write(
        tmp_path / "all.json",
        **picture(0x102030, f"{name}/crème & co"),
        preview=node("PreviewImage", images=["blank", 0]),
        frames=node("EmptyImage", width=16, height=16, batch_size=3, color=0),
        video=node("SaveWEBM", images=["frames", 0], filename_prefix=f"{name}/clip", codec="vp9", fps=8, crf=32),
        silence=node("EmptyAudio", duration=0.5, sample_rate=8000, channels=1),
        audio=node("SaveAudio", audio=["silence", 0], filename_prefix=f"{name}/sound"),
        empty=node("EmptyLatentImage", width=64, height=64, batch_size=1),
        latent=node("SaveLatent", samples=["empty", 0], filename_prefix=f"{name}/latent"),
        **{"12:5": act("鍋\nof text", journal)},
    )
    printed = run(workflow).out + run(workflow).out
    out = tmp_path / "out"
    assert len(visitors(journal)) == 1 and files(out / "all") == files(out / "all-2")
    assert sorted(printed.splitlines()) == sorted(str(out / name) for name in files(out))
    for folder in (out / "all", out / "all-2"):
        for image in (folder / name / "crème & co_00001_.png", *folder.glob("*.png")):
            assert Image.open(image).getcolors() == [(64, (0x10, 0x20, 0x30))]
        with av.open(next(folder.rglob("*.webm"))) as video, av.open(next(folder.rglob("*.flac"))) as audio:
            assert len(list(video.decode())) == 3 and sum(frame.samples for frame in audio.decode()) == 4000
        assert safetensors.torch.load_file(next(folder.rglob("*.latent")))["latent_tensor"].shape == (1, 4, 8, 8)
        assert (folder / "12_5.txt").read_bytes() == "鍋\nof text".encode()
        assert json.loads((folder / "report.json").read_bytes()) == server.request("/sear/report")
        assert len(files(folder)) == 9

    next((server.base / "output" / name).glob("*.webm")).unlink()
    assert re.search(r"clip_00001_\.webm was not saved.*404", run(workflow, status=1).err)
    assert len(files(out / "all-3")) == 8


def test_outputs_of_unusual_shapes_are_kept_and_fail_nothing(run, tmp_path):
    shown = {
        "details": {"info": [{"filename": None}, {"filename": "model.gguf", "size": 3}]},
        "bare": {"text": "a pan"},
        "nested": {"text": [["one", "two"], None]},
        "number": {"text": [1.5]},
    }
    run(write(tmp_path / "a.json", **{name: node("Show", ui=json.dumps(ui)) for name, ui in shown.items()}))
    texts = {path.stem: path.read_text() for path in tmp_path.glob("out/a/*.txt")}
    assert texts == {"bare": "a pan", "nested": "one", "nested-2": "two", "number": "1.5"}
    assert json.loads((tmp_path / "out/a/outputs.json").read_bytes())["details"] == shown["details"]


def test_a_list_of_characters_is_not_joined(run, tmp_path):
    own = {"counts": {"text": ["2", "2", "1"]}, "nested": {"text": [["a", "b"]]}, "word": {"text": "pan"}}
    nodes = {name: node("Show", ui=json.dumps(ui)) for name, ui in own.items()}
    run(write(tmp_path / "a.json", **listed(*"221"), **nodes), write(tmp_path / "b.json", **listed(*"yny")))
    texts = {name: shown(tmp_path / "out/a", name) for name in ("each", *own)}
    assert texts == {"each": ["2", "2", "1"], "counts": ["2", "2", "1"], "nested": ["a", "b"], "word": ["pan"]}
    assert shown(tmp_path / "out/b", "each") == ["y", "n", "y"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such file names")
def test_titles_and_names_stay_text_and_the_printed_paths_exist(run, tmp_path):
    hot = act("raise", tmp_path / "journal", after=["save", 0]) | {"_meta": {"title": CONTROLS}}
    unsent = picture(prefix="\x1b")["save"]  # a name for which ComfyUI drops the connection
    nodes = picture(5, "\x9b\x85\u2028") | {"unsent": unsent, "hot": hot}
    nodes["save"]["inputs"]["images"] = ["unsent", 0]
    workflow = write(tmp_path / f"{CONTROLS}.json", **nodes)
    printed = run(workflow, status=1)
    assert r"\x1b_00001_.png was not saved" in printed.err and len(list(tmp_path.glob("out/*/____00001_.png"))) == 1
    assert f'{ESCAPED}.json: node hot "{ESCAPED}", Act' in printed.err and is_text(printed.err + printed.out)
    assert sorted(printed.out.splitlines()) == sorted(str(tmp_path / "out" / name) for name in files(tmp_path / "out"))


@posix
def test_a_finished_node_is_downloaded_at_once_and_nohup_is_heeded(server, tmp_path):
    journal, folder = tmp_path / "journal", tmp_path / "sear-output/a"
    nodes = two_savers("stall", journal) | picture(7, f"{uuid.uuid4().hex}/pic")
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with command(tmp_path, write(tmp_path / "a.json", **nodes), "--server", server.url) as process:
            reached(process, journal)
            process.send_signal(signal.SIGHUP)
            until(lambda: len(files(folder) - {"job.json"}) == len(FIRST_SAVER), 20)
            assert {name.rpartition("/")[2] for name in results(folder)} == FIRST_SAVER
            (tmp_path / "journal.go").touch()
            assert process.wait(60) == 0
    finally:
        signal.signal(signal.SIGHUP, usual)
        (tmp_path / "journal.go").touch()
    assert len(results(folder)) == len(FIRST_SAVER) + 4


STOPPED_DOWNLOAD = """
import os, signal
import aiohttp
async def half(stream):
    yield (await stream.read())[:40]
    os.kill(os.getpid(), signal.SIGKILL)
aiohttp.StreamReader.iter_any = half
"""


@posix
def test_a_killed_download_leaves_no_part_and_the_next_run_clears_up(server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STOPPED_DOWNLOAD)
    arguments, out = (write(tmp_path / "a.json", **picture(9)), "--server", server.url), tmp_path / "sear-output"
    with command(tmp_path, *arguments, PYTHONPATH=str(tmp_path)) as process:
        assert process.wait(60) == -signal.SIGKILL
    assert sorted(path.name[:9] for path in out.iterdir()) == [".running-", "a"] and files(out / "a") == {"job.json"}
    with command(tmp_path, *arguments) as process:
        assert process.wait(60) == 0
    assert sorted(path.name for path in out.iterdir()) == ["a", "a-2"] and len(results(out / "a-2")) == 1


def test_an_address_that_answers_but_is_not_comfyuis_is_called_wrong(server, tmp_path, capsys):
    workflow = write(tmp_path / "a.json", **picture())
    assert main(["run", workflow, "--server", f"{server.url}/elsewhere", "--out", str(tmp_path)]) == 1
    assert "404 Not Found: give --server the address of ComfyUI's page" in capsys.readouterr().err


def test_each_failure_names_its_node_and_the_batch_goes_on(run, tmp_path):
    hot = act("raise", tmp_path / "journal", after=["save", 0]) | {"_meta": {"title": "Stove"}}
    narrow = {"narrow": node("EmptyImage", width=-1, height=8, batch_size=1, color=0)}
    narrow["show"] = node("PreviewImage", images=["narrow", 0])
    encoder = node("SearLoadTextEncoder", clip_name1="lost.gguf", clip_name2="none", mmproj="none", type="flux")
    modelless = {"2": encoder, "show": node("PreviewAny", source=["2", 0])}
    cases = {
        "modelless": (modelless, "rejected: node 2, SearLoadTextEncoder: Value not in list: clip_name1: 'lost.gguf'"),
        "raises": (picture(1) | {"hot": hot}, 'node hot "Stove", Act: the pan is too hot'),
        "invalid": (narrow, "rejected: node narrow, EmptyImage: Value -1 smaller than min of 1: width"),
        "partly": (picture(2) | narrow, "left out: node narrow, EmptyImage: Value -1"),
        "unknown": ({"9": node("Absent")}, "node 9, Absent: ComfyUI has no such node"),
        "dangling": ({"show": node("PreviewImage", images=["lost", 0])}, "node show, PreviewImage: .*lost"),
        "idle": ({"blank": picture()["blank"]}, "no outputs"),
    }
    paths = [write(tmp_path / f"{name}.json", **nodes) for name, (nodes, _) in cases.items()]
    errors = run(*paths, write(tmp_path / "good.json", **picture(3)), status=1).err
    for name, (_, message) in cases.items():
        assert re.search(f"{name}.json: .*{message}", errors)
    assert "7 of 8 workflows failed" in errors and errors.count("lost.gguf") == 1
    colors = {path.parent.name: Image.open(path).getpixel((0, 0))[2] for path in tmp_path.rglob("*.png")}
    assert colors == {"raises": 1, "partly": 2, "good": 3}


def test_set_follows_the_declared_types_and_text_streams(run, server, tmp_path):
    path, _ = miniature(server.place("LLM", "x").parent, "llama", name="run.gguf")
    model = node("SearLoadLanguageModel", model_name=path.name)
    generate = text_node(["model", 0], ["model", 0], 3)
    workflow = write(tmp_path / "a.json", model=model, text=generate, show=node("PreviewAny", source=["text", 0]))
    sampling = {"temperature": 1.5, "top_k": 9, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "seed": 2**63 + 1}
    changes = {f"sampling_mode.{name}": value for name, value in sampling.items()}
    changes |= {"sampling_mode": "on", "prompt": "12", "use_default_template": False}
    settings = [f"--set=text.{name}={value}" for name, value in changes.items()]
    errors = run(workflow, *settings, "--set", "model.precision=strict").err
    (entry,) = server.request("/history?max_items=1").values()
    posted = entry["prompt"][2]
    assert posted["text"]["inputs"] == generate["inputs"] | changes
    assert posted["model"]["inputs"]["precision"] == "strict"
    text = (tmp_path / "out/a/show.txt").read_bytes().decode()
    assert text and f"node text, TextGenerate:\n{text}\n" in errors

    for setting, cause in {
        "model.precison=fast": "Did you mean 'precision'",
        "text.max_length=2.5": "a whole number",
        "text.sampling_mode=onn": "Did you mean 'on'",
        "text.sampling_mode.top_k=4": "no input 'sampling_mode.top_k'",
    }.items():
        assert cause in run(workflow, "--set", setting, status=1).err
    assert list(server.request("/history?max_items=1").values()) == [entry]


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_a_few_lines_elsewhere(terminal, run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    errors = run(write(tmp_path / "a.json", count=act("count", tmp_path / "journal"))).err
    assert re.search(r"node count, Act.*/200", errors) and ("\r" in errors) == terminal
    assert terminal or ("Act: 200/200" in errors and len(errors.splitlines()) <= 12)


@pytest.mark.parametrize("terminal", [False, True])
def test_tuning_is_shown_without_a_line_for_each_event(terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    progress = Progress({"3": node("KSampler")})
    progress("executing", {"node": "3"})
    for done in [0, 1, 2] * 20:
        progress("sear.tuning", {"node": "3", "op": "linear", "step": "timing", "done": done, "total": 2})
    progress.close()
    errors = capsys.readouterr().err
    assert "for linear: timing" in errors if terminal else errors == "  node 3, KSampler: choosing kernels\n"


@posix
def test_ctrl_c_cancels_only_its_own_prompt_and_needs_no_torch(server, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    journals = [tmp_path / name for name in ("first", "second")]
    first, second = (write(path.with_suffix(".json"), wait=act("stall", path)) for path in journals)
    options = {"PYTHONPATH": str(tmp_path)}
    with command(tmp_path, first, "--server", server.url, **options) as running:
        reached(running, journals[0])
        (prompt,) = queued(server, "running")
        with command(tmp_path, second, "--server", server.url, **options) as waiting:
            until(lambda: queued(server, "pending"))
            waiting.send_signal(signal.SIGINT)
            assert waiting.wait(60) == 130 and "Traceback" not in waiting.stderr.read()
        assert (queued(server, "running"), queued(server, "pending")) == ([prompt], [])
        running.terminate()
        assert running.wait(60) == 130
    entry = until(lambda: server.request(f"/history/{prompt}"), 30)[prompt]
    assert entry["status"]["messages"][-1][0] == "execution_interrupted" and not visitors(journals[1])


@pytest.mark.skipif(os.name == "nt", reason="Windows reports a closed pipe as an invalid argument")
def test_a_reader_that_leaves_early_does_not_end_the_batch(server, tmp_path):
    workflow = write(tmp_path / "a.json", **picture())
    with command(tmp_path, workflow, workflow, "--server", server.url) as process:
        process.stdout.close()
        assert process.wait(60) == 0, process.stderr.read()
    assert len(list(tmp_path.glob("sear-output/*/*.png"))) == 2


def test_a_cancel_by_someone_else_is_a_failure(server, tmp_path):
    journal = tmp_path / "journal"
    workflow = write(tmp_path / "a.json", wait=act("stall", journal))
    with command(tmp_path, workflow, "--server", server.url) as running:
        reached(running, journal)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(server.run, picture(), 60)
            server.request("/queue", {"delete": until(lambda: queued(server, "pending"))})
            error = waiting.exception()
        server.request("/interrupt", {})
        assert running.wait(60) == 1 and "node wait, Act: cancelled" in running.stderr.read()
    assert "removed from the server's queue" in str(error)
