"""scripts/figures.py, on copies of the docs. test_benchmark.py also gives it the benchmark's real output."""

import dataclasses
import re

import pytest

from comfy_sear.bench.measure import Row
from support.figures import Docs

FLUX = "Flux.1 step, 1024x1024, Q4_K"


@pytest.fixture
def docs(tmp_path):
    return Docs(tmp_path)


def measured(suite, work, ours_ms, baseline_ms, baseline="dense", **more):
    row = Row(work, baseline, ours_ms, baseline_ms, 1e-3, 2e-3, max_ratio=0.01, ops=[{"op": "linear"}], **more)
    return {"suite": suite, "ratio": row.ratio, "on_target": row.on_target, **dataclasses.asdict(row)}


def results(docs, *rows, **more):
    return {
        "schema": 1, "device": {"name": docs.gpu}, "cpu": {"name": "Abacus", "cores": 3}, "miniature": False,
        "versions": {"torch": "7.7", "cudnn": 91900, "kitchen": None}, "portable": False, "changed": [],
        "finished": [], "rows": rows, **more,
    }  # fmt: skip


def publish(docs, *files):
    done = docs.publish(*files)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


def test_the_pages_and_the_chart_agree_with_the_figures(docs):
    assert publish(docs) == set(), "run python scripts/figures.py"


@pytest.mark.parametrize(
    "name", ["README.md", "docs/speed.md", "docs/internals/benchmarks.md", "docs/internals/benchmarks.svg"]
)
def test_an_edited_figure_is_put_back(docs, name):
    right = docs.read(name)
    (docs.folder / name).write_text(re.sub(r"\d\.\d\d+(x| of| /)", r"9.99\1", right, count=1), encoding="utf-8")
    assert publish(docs) == {name} and docs.read(name) == right


def test_a_new_row_reaches_every_page_with_its_machine_and_without_its_target(docs):
    docs.drop("kind", "portable")
    before = docs.rows("default", "flux")
    earlier, later = (measured("flux", f"{FLUX}, strict", ms, 100.0, peak_gib=5.0) for ms in (555.0, 777.0))
    publish(docs, results(docs, earlier), results(docs, later))
    filled = re.sub(r"\|(  \|)+", "|", docs.tables)  # the other rows decide which empty columns there are
    assert f"| {FLUX}, strict | dense | 777.0 / 100.0 | 7.770 | 1.0e-3 / 2.0e-3 | 5.00 |" in filled
    assert f"| {docs.gpu} and Abacus (3 cores) | torch 7.7, cuDNN 9.19 | `flux` |" in docs.tables
    for name, figure in (("README.md", "| 5.0 GiB"), ("docs/speed.md", "| 7.77x")):
        assert figure in docs.read(name) and "Abacus (3 cores)" in docs.read(name)
    chart = docs.read("docs/internals/benchmarks.svg")
    assert "7.77 of dense" in chart and "target" not in chart
    after = docs.rows("default", "flux")
    assert [row["work"] for row in after] == [row["work"] for row in before]
    assert [row["ours_ms"] for row in after[1:]] == [row["ours_ms"] for row in before[1:]]
    assert not {"ops", "cases", "max_ratio", "on_target"} & set(after[0])
    assert publish(docs) == set()


def test_only_a_whole_suite_drops_rows_that_it_no_longer_has(docs):
    vaes = docs.rows("default", "vae")
    rows = measured("linear", "a new layer", 1.0, 2.0), measured("vae", vaes[0]["work"], 1.0, 2.0)
    publish(docs, results(docs, *rows, finished=["linear", "vae"], changed=["families"]))
    assert [row["work"] for row in docs.rows("default", "linear")] == ["a new layer"]
    assert [row["ours_ms"] for row in docs.rows("default", "vae")] == [1.0, *(row["ours_ms"] for row in vaes[1:])]


def test_some_models_of_the_steps_suite_leave_the_others_rows(docs):
    image = "Flux.1, 1024x1024, Q4_K, strict"
    flux, wan = (measured("steps", name, 60.0, 80.0) for name in (image, "a clip"))
    publish(docs, results(docs, flux, finished=["steps"]), results(docs, wan, finished=["steps"], changed=["models"]))
    assert [row["work"] for row in docs.rows("default", "steps")] == [image, "a clip"]
    assert "| a clip | dense | 60.0 / 80.0 | 0.750 |" in docs.tables and "a clip" not in docs.read("docs/speed.md")
    assert ">a clip<" in docs.read("docs/internals/benchmarks.svg")
    publish(docs, results(docs, finished=["steps"], changed=["families"]))
    assert len(docs.rows("default", "steps")) == 2  # a run with no row has nothing to replace them with
    publish(docs, results(docs, flux, finished=["steps"], changed=["families"]))
    assert [row["work"] for row in docs.rows("default", "steps")] == [image]


def test_a_suite_that_has_not_been_run_says_so(docs):
    docs.drop("suite", "lookup")
    publish(docs)
    assert "`comfy-sear bench lookup` has no published figures." in docs.tables


def test_language_and_startup_rows_have_columns_of_their_own(docs):
    docs.drop("kind", "portable")
    text = measured("language", "Qwen3-8B, Q4_K, decode", 4.0, 2.0, tokens_per_s=250.0, gb_per_s=1234.0)
    first = measured("startup", "Flux.1 image and VAE, first run", 9000.0, 2000.0, cases=[{"kernels": 21}])
    publish(docs, results(docs, text, first))
    assert "| Work | Tokens/s | GB/s |" in docs.tables and "| Qwen3-8B, Q4_K, decode | 250 | 1234 |" in docs.tables
    assert "| Flux.1 image and VAE, first run | 9.0 | 2.0 | 7.0 | 21 |" in docs.tables
    assert "| 250 tokens/s |" in docs.read("README.md") and "| 7 s longer" in docs.read("README.md")


def test_the_readme_gives_a_familys_precisions_side_by_side_and_comfyuis_int8_file(docs):
    names = "A new family, 1024x1024, Q4_K, fast", "Flux.1, 1024x1024, ComfyUI's int8 file"
    publish(docs, results(docs, *(measured("steps", name, 33.0, 100.0) for name in names)))
    assert "| A new family, 1024x1024 |  | 0.33x |" in docs.read("README.md")
    assert "int8 file, without Sear | 0.33x the time |" in docs.read("README.md")


def test_a_portable_run_stands_beside_the_default_one(docs):
    usual = docs.rows("default", "vae")[0]
    row, device = measured("vae", usual["work"], 30.0, 40.0, "stock"), {"name": f"{docs.gpu} (portable kernels)"}
    changed = publish(docs, results(docs, row, device=device, portable=True, finished=["vae"]))
    assert changed == {"docs/benchmarks.json", "docs/internals/benchmarks.md"}
    lines = [line for line in docs.tables.splitlines() if "code, " in line]
    assert lines[0].startswith(f"| {usual['work']} |") and f" | {usual['ratio']:.3f} | 0.750 | " in lines[0]
    assert lines[1].split(" | ")[4] == ""
    assert f"`comfy-sear bench vae --portable`, on {docs.gpu} and Abacus (3 cores)" in docs.tables


def test_a_portable_run_of_text_or_of_a_first_image_gives_its_rate_or_its_wait(docs):
    text, first = "Qwen3-8B, Q4_K, decode", "Flux.1 image and VAE, first run"
    for ms, portable in ((4000.0, False), (5000.0, True)):
        rate = measured("language", text, ms, 2.0, tokens_per_s=1e6 / ms)
        wait = measured("startup", first, ms, 1000.0, cases=[{"kernels": 21}])
        publish(docs, results(docs, rate, wait, portable=portable))
    assert f"| {text} | 250 | 200 |" in docs.tables and f"| {first} | 4.0 | 1.0 | 3.0 | 4.0 | 21 |" in docs.tables


def test_the_incumbent_keeps_the_baseline_of_its_own_run(docs):
    rows = [measured("flux", f"{FLUX}, {name}", 90.0, 100.0, incumbent_ms=450.0) for name in ("strict", "fast")]
    lora = measured("flux", "with LoRAs, strict", 95.0, 90.0, "no LoRA", incumbent_ms=900.0)
    publish(docs, results(docs, *rows, lora))
    assert docs.rows("default", "flux")[0]["ours_ms"] == 90
    publish(docs, results(docs, measured("flux", f"{FLUX}, strict", 40.0, 50.0)))
    assert docs.tables.count("| 450.0 |") == 1 and f"| {FLUX} | 450.0 | 100.0 | 4.50 |" in docs.tables
    assert "| with LoRAs | 900.0 |  |  |" in docs.tables


def test_the_readme_has_the_incumbent_beside_each_family(docs):
    work = "Flux.1, 1024x1024, Q4_K, strict"
    publish(docs, results(docs, measured("steps", work, 70.0, 100.0, incumbent_ms=450.0)))
    assert re.search(r"^\| Flux.1, 1024x1024 \| 0.70x \|.*\| 4.50x \|$", docs.read("README.md"), re.MULTILINE)


@pytest.mark.parametrize(
    "fault, cause",
    [
        ({"schema": 2}, "not what `comfy-sear bench --json` writes"),
        ({"miniature": True}, "--miniature"),
        ({"changed": ["families", "size"]}, "--size"),
        ({"device": {"name": "another card"}}, "flux on another card"),
        ({"finished": ["flux"]}, "looks for 'Flux.1 step, 1024x1024"),
    ],
)
def test_unusable_results_change_nothing(docs, fault, cause):
    before = docs.read("docs/benchmarks.json"), docs.tables
    done = docs.publish(results(docs, measured("flux", "a new step", 1.0, 2.0), **fault))
    assert done.returncode == 1 and cause in done.stderr and "Traceback" not in done.stderr
    assert (docs.read("docs/benchmarks.json"), docs.tables) == before


@pytest.mark.parametrize(
    "mark, cause", [("", "must have `<!-- figures: vaes"), ("<!-- figures: a -->", "figures of a,")]
)
def test_a_missing_or_unknown_mark_is_named(docs, mark, cause):
    page = docs.folder / "docs/speed.md"
    page.write_text(docs.read("docs/speed.md").replace("<!-- figures: vaes -->", mark), encoding="utf-8")
    assert cause in docs.publish().stderr
