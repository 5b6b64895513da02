"""A first run compiles its slow kernels all at once, and that leaves no trace in its result."""

import json

from support import ROOT, run_python


def first_run(name, folder):
    done = run_python(folder, ROOT / "tests/support/first_run.py", name, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_a_vae_leaves_no_convolution_or_norm_for_later(tmp_path):
    run = first_run("vae", tmp_path)
    assert {"conv_kernel", "apply_kernel", "cell_filters_kernel"} <= set(run["ahead"])
    assert set(run["later"]) <= {"weights_kernel"} and run["error"] < 0.02


def test_the_first_int8_layer_compiles_for_every_width(tmp_path):
    run = first_run("int8", tmp_path)
    assert run["ahead"].count("int8_weight_kernel") == 3 and "int8_normed_kernel" in run["ahead"]
    assert "int8_weight_kernel" not in run["later"] and run["error"] < 0.02
