import json

from PIL import Image

from support import GPU, ROOT, run_python
from support.examples import DIFFUSION_OPS


def test_the_demo(tmp_path):
    done = run_python(tmp_path, ROOT / "scripts/demo.py", tmp_path / "out")
    assert done.returncode == 0, done.stderr[-3000:]
    assert "weights are random" in done.stdout and "Kernel report" in done.stdout
    picture = Image.open(tmp_path / "out/picture.png")
    assert picture.size == (128, 128) and len(picture.getcolors(1 << 16)) > 1000
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert {op["op"] for op in report["ops"]} == {*DIFFUSION_OPS, "attention"}
    assert {block["status"] for block in report["blocks"]} == {"fused"}
    assert not [v for op in report["ops"] for v in op["candidates"] if v["status"] == "raised"]
    if GPU:
        assert {op["op"] for op in report["ops"] if op["chosen"].startswith("triton")} == {
            op["op"] for op in report["ops"]
        }
