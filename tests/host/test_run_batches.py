"""`comfy-sear run` with tables, sweeps, --resume, local files and pictures as workflows, against a real ComfyUI."""

import hashlib
import os
import re
import shutil
import uuid
import wave

import av
import pytest
import safetensors.torch
from PIL import Image

from comfy_sear.cli import main, runner
from comfy_sear.cli.batch import MOST_REJECTIONS
from support.running import act, color, command, files, jobs, picture, reached, visitors, write, write_table
from support.workflows import node


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(server, out, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        result = main(["run", *map(str, arguments), "--server", server.url, "--out", str(out)])
        errors = capsys.readouterr().err
        assert result == status, errors
        return errors

    return run


def paint(path, blue):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), (0, 0, blue)).save(path, "PNG")
    return path


def loading(name):
    return picture() | {"blank": node("LoadImage", image=name)}


def blues(out):
    return [color(out / name)[2] for name, job in jobs(out).items() if job["status"] == "finished"]


def test_each_row_and_swept_value_has_a_folder_that_records_it(run, out, tmp_path):
    workflow = write(
        tmp_path / "pan.json",
        **picture(),
        text=node("PreviewAny", source=["words", 0]),
        words=node("PrimitiveString", value=""),
    )
    table = '\ufeffSpring pans;;\r\n\r\n#client;blank.color;words.value\r\nAda;1;"hot;\r\n鍋"\r\n;;\r\nBo;2;007\r\n'
    (tmp_path / "rows.csv").write_bytes(table.encode())
    errors = run(workflow, "--csv=rows.csv", "--sweep=blank.width=8,16", "--set=blank.height=4")
    rows = [(4, "Ada", 1, "hot;\n鍋"), (6, "Bo", 2, "007")]
    expected = [(*row, width) for row in rows for width in (8, 16)]
    assert list(jobs(out)) == [f"pan_0000{number}" for number in (1, 2, 3, 4)]
    for (name, job), (row, client, blue, text, width) in zip(jobs(out).items(), expected, strict=True):
        assert job["values"] == {"blank.height": 4, "blank.color": blue, "words.value": text, "blank.width": width}
        assert (job["status"], job["row"], job["notes"]) == ("finished", row, {"#client": client})
        assert Image.open(next((out / name).glob("*.png"))).size == (width, 4) and color(out / name)[2] == blue
        assert (out / name / "text.txt").read_bytes() == text.encode()
    assert "[4/4]" in errors and "(row 6, blank.width=16)" in errors


def test_every_row_is_checked_before_the_first_runs(run, out, tmp_path):
    journal = tmp_path / "journal"
    nodes = {"size": picture()["blank"], "idle": picture()["blank"], "first": act("pass", journal, after=["size", 0])}
    workflow = write(tmp_path / "a.json", **loading("own.png"), **nodes)
    paint(tmp_path / "good.png", 1)
    rows = [["good.png", 8], ["good.png", 0], ["lost.png", 8], ["good.png", 2.5], ["", 8]]
    errors = run(workflow, "--csv", write_table(tmp_path / "rows.csv", ["blank.image", "size.width"], *rows), status=1)
    causes = ["row 3 .*at least 1", "row 4 .*no such file", "row 5 .*whole number", "its own blank.image=own.png"]
    assert all(re.search(cause, line) for cause, line in zip(causes, errors.splitlines(), strict=True)), errors
    assert "node idle leads to no output" in run(workflow, "--sweep=idle.color=1,2", status=1)
    assert not visitors(journal) and not list(out.iterdir())


def test_a_workflow_that_is_rejected_for_every_row_is_given_up(run, out, tmp_path):
    lost = {"vae": node("VAELoader", vae_name="lost.safetensors"), "save": node("PreviewAny", source=["vae", 0])}
    workflows = write(tmp_path / "bad.json", **picture() | lost), write(tmp_path / "good.json", **picture())
    errors = run(*workflows, "--sweep=blank.color=1,2,3,4,5,6,7", status=1)
    assert [job["status"] for job in jobs(out).values()] == ["failed"] * MOST_REJECTIONS + ["finished"] * 7
    assert "bad.json was rejected 5 times" in errors and "2 of 14 jobs did not run" in errors
    assert "lost.safetensors" in jobs(out)["bad_00001"]["errors"][0]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals")
def test_resume_after_sigkill_runs_only_what_did_not_finish(run, server, out, tmp_path):
    workflow = write(tmp_path / "a.json", **picture(), last=act("pass", "", after=["save", 0]))
    heads = ["blank.color", "last.action", "last.journal"]
    rows = [[n, action, tmp_path / f"row {n}"] for n, action in enumerate(["pass", "raise", "stall", "pass"])]
    table = write_table(tmp_path / "rows.csv", heads, *rows)
    try:
        with command(tmp_path, workflow, "--csv", table, "--server", server.url, "--out", out) as process:
            reached(process, rows[2][2])
    finally:
        (tmp_path / "row 2.go").touch()
    assert process.returncode == -9
    assert [job["status"] for job in jobs(out).values()] == ["finished", "failed", "started"]
    kept = {path: path.read_bytes() for path in out.glob("a_*/*")}

    rows[1][1] = "pass"
    write_table(tmp_path / "rows.csv", heads, *reversed(rows))
    assert "Already finished in" in run(workflow, "--csv", table, "--resume")
    assert sorted(blues(out)) == [0, 1, 2, 3] and len(jobs(out)) == 6 and len(visitors(rows[0][2])) == 1
    assert kept == {path: path.read_bytes() for path in kept} and not list(out.glob(".running-*"))
    assert "4 of 4." in run(workflow, "--csv", table, "--resume") and len(jobs(out)) == 6


def test_resume_goes_by_what_a_job_would_run(run, out, tmp_path):
    def new_jobs(nodes, *names):
        before = len(jobs(out))
        run(write(tmp_path / "a.json", **nodes), "--sweep", f"blank.image={','.join(names)}", "--resume")
        return len(jobs(out)) - before

    nodes = loading("")
    paint(tmp_path / "x.png", 1), paint(tmp_path / "y.png", 2)
    assert new_jobs(nodes, "x.png") == 1
    assert new_jobs(nodes, "y.png", "x.png", "x.png") == 2
    nodes["save"]["_meta"] = {"title": "Renamed"}
    assert new_jobs(nodes, "x.png", "y.png") == 0
    paint(tmp_path / "y.png", 3)
    assert new_jobs(nodes, "x.png", "y.png") == 1 and sorted(blues(out)) == [1, 1, 2, 3]
    nodes["save"]["inputs"]["filename_prefix"] = "other"
    assert new_jobs(nodes, "x.png") == 1
    for record in out.glob("*/job.json"):
        record.write_text('{"status": "fini')
    shutil.rmtree(out / "a_00001")
    run(tmp_path / "a.json", "--sweep=blank.image=x.png", "--resume")
    assert color(out / "a_00001")[2] == 1


def test_local_files_are_uploaded_and_replace_nothing(run, server, out, tmp_path):
    name = f"crème & {uuid.uuid4().hex}.png"
    theirs = paint(server.base / "input" / name, 9)
    first, _ = (paint(tmp_path / "shoot" / folder / name, blue) for folder, blue in (("a", 1), ("b", 2)))
    cells = [f"a/{name}"], [f"b\\{name}"], [name], [first]
    table = write_table(tmp_path / "shoot/rows.csv", ["blank.image"], *cells)
    run(write(tmp_path / "a.json", **loading("")), "--csv", table)
    assert blues(out) == [1, 2, 9, 1] and Image.open(theirs).getpixel((0, 0))[2] == 9
    assert len(list((server.base / "input/sear").rglob(f"{name[:-4]}*"))) == 2
    digest = hashlib.sha256(first.read_bytes()).hexdigest()
    assert jobs(out)["a_00001"]["files"] == {"blank.image": {"path": str(first), "sha256": digest}}


def test_a_workflows_file_is_taken_from_the_comfyui_in_which_it_was_made(run, out, tmp_path, monkeypatch):
    path = paint(tmp_path / "ComfyUI/input/pasted" / f"{uuid.uuid4().hex}.png", 4)
    monkeypatch.setattr("comfy_sear.cli.inputs.find_base", lambda: tmp_path / "ComfyUI")
    assert f"blank.image is {path}" in run(write(tmp_path / "a.json", **loading(f"pasted/{path.name}")))
    assert blues(out) == [4]


def test_every_kind_of_input_file_is_uploaded(run, out, tmp_path):
    made = {
        "frames": node("EmptyImage", width=16, height=16, batch_size=3, color=0),
        "video": node("SaveWEBM", images=["frames", 0], filename_prefix="clip", codec="vp9", fps=8, crf=32),
        "empty": node("EmptyLatentImage", width=64, height=32, batch_size=1),
        "latent": node("SaveLatent", samples=["empty", 0], filename_prefix="noise"),
    }
    run(write(tmp_path / "made.json", **made))
    for suffix in ("webm", "latent"):
        next(out.glob(f"made/*.{suffix}")).rename(tmp_path / f"mine.{suffix}")
    paint(tmp_path / "mine.png", 51)
    with wave.open(str(tmp_path / "mine.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(2 * 4000))
    nodes = {
        "mask": node("LoadImageMask", image="mine.png", channel="blue"),
        "grey": node("MaskToImage", mask=["mask", 0]),
        "picture": node("SaveImage", images=["grey", 0], filename_prefix="mask"),
        "sound": node("LoadAudio", audio="mine.wav"),
        "flac": node("SaveAudio", audio=["sound", 0], filename_prefix="sound"),
        "video": node("LoadVideo", file="mine.webm"),
        "parts": node("GetVideoComponents", video=["video", 0]),
        "size": node("GetImageSize", image=["parts", 0]),
        "count": node("PreviewAny", source=["size", 2]),
        "latent": node("LoadLatent", latent="mine.latent"),
        "again": node("SaveLatent", samples=["latent", 0], filename_prefix="again"),
    }
    run(write(tmp_path / "a.json", **nodes))
    assert color(out / "a") == (51, 51, 51) and (out / "a/count.txt").read_text() == "3"
    assert safetensors.torch.load_file(next(out.glob("a/*.latent")))["latent_tensor"].shape == (1, 4, 4, 8)
    with av.open(next(out.glob("a/*.flac"))) as audio:
        assert sum(frame.samples for frame in audio.decode()) == 4000


def test_a_table_reaches_only_media_in_its_own_folder(run, server, out, tmp_path):
    name = f"{uuid.uuid4().hex}.png"
    outside, workflow = paint(tmp_path / name, 1), write(tmp_path / "a.json", **loading(""))
    paint(tmp_path / "shoot/.hidden" / name, 2), paint(tmp_path / "shoot/notes.txt", 3)
    causes = {f"../{name}": "outside", outside: "outside", f".hidden/{name}": "hidden", "notes.txt": "no picture"}
    if os.name != "nt":
        (tmp_path / "shoot/link.png").symlink_to(outside)
        causes["link.png"] = "outside"
    table = write_table(tmp_path / "shoot/rows.csv", ["blank.image"], *([cell] for cell in causes))
    lines = run(workflow, "--csv", table, status=1).splitlines()
    assert all(cause in line and "not sent" in line for cause, line in zip(causes.values(), lines, strict=True))
    assert not list((server.base / "input").rglob(name))
    run(workflow, "--set", f"blank.image={outside}")
    assert blues(out) == [1]


def test_two_files_of_one_name_are_not_guessed_between(run, server, out, tmp_path):
    name = f"{uuid.uuid4().hex}.png"
    paint(server.base / "input" / name, 1), paint(tmp_path / name, 2)
    workflow = write(tmp_path / "a.json", **loading(name))
    assert f'"{tmp_path / name}" for this one, or "{name} [input]" for ComfyUI\'s' in run(workflow, status=1)
    for choice in (f"{name} [input]", tmp_path / name):
        run(workflow, "--set", f"blank.image={choice}")
    assert blues(out) == [1, 2]


def test_a_file_that_the_server_would_refuse_is_named_first(run, out, tmp_path):
    os.truncate(paint(tmp_path / "large.png", 1), 101 * 2**20)
    errors = run(write(tmp_path / "a.json", **loading("large.png")), status=1)
    assert "large.png has 101.0 MB, and the server takes 100" in errors and not files(out)


def test_a_file_that_changes_during_the_run_fails_only_its_job(server, out, tmp_path):
    journal = tmp_path / "journal"
    paths = [paint(tmp_path / f"{blue}.png", blue) for blue in (1, 2, 3)]
    workflow = write(tmp_path / "a.json", **loading(""), last=act("stall", journal))
    options = "--sweep=blank.image=1.png,2.png,3.png", "--server", server.url, "--out", out
    with command(tmp_path, workflow, *options) as process:
        reached(process, journal)
        paint(paths[1], 7)
        (tmp_path / "journal.go").touch()
        assert process.wait(60) == 1 and "2.png has changed since this run began" in process.stderr.read()
    assert blues(out) == [1, 3]


@pytest.mark.parametrize("animated", [False, True])
def test_a_picture_that_comfyui_saved_runs_again(animated, run, server, out, tmp_path):
    source = paint(server.base / "input" / f"{uuid.uuid4().hex}.png", 1)
    nodes = loading(source.name)
    if animated:
        nodes["save"] = node("SaveAnimatedPNG", images=["blank", 0], filename_prefix="pic", fps=2, compress_level=1)
    nodes["save"]["_meta"] = {"title": "Crème 鍋"}
    run(write(tmp_path / "a.json", **nodes))
    shutil.copy(next(out.glob("a/*.png")), tmp_path / "b.PNG")
    run("b.PNG", "--set", "Crème 鍋.filename_prefix=again")
    paint(source, 2)
    run("b.PNG")
    assert blues(out) == [1, 1, 2] and len(list(out.glob("b/again_*.png"))) == 1


def test_a_long_batch_leaves_only_its_last_jobs_in_the_history(run, server, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "KEPT_PROMPTS", 2)
    server.run(picture())
    others = set(server.request("/history"))
    run(write(tmp_path / "a.json", **picture()), "--sweep=blank.color=1,2,3,4")
    history = server.request("/history")
    ours = [entry["prompt"][2]["blank"]["inputs"]["color"] for key, entry in history.items() if key not in others]
    assert ours == [3, 4] and others <= history.keys()
