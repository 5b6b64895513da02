"""`comfy-sear bench`."""

import argparse
import dataclasses
import os

from ..bench import STEP_MODELS, SUITES, VAE_FAMILIES, Sweep
from .common import Commands, fail, user_path

MINIATURE_SWEEP = Sweep(shapes=((8, 256),), tokens=(5, 130), samples=1)


def add_parser(commands: Commands) -> None:
    bench = commands.add_parser("bench", help="check and time Sear against stock ComfyUI, on random weights")
    bench.add_argument("suites", nargs="*", type=_suite, metavar="SUITE", help=f"all, or any of {', '.join(SUITES)}")
    bench.add_argument(
        "--json", type=user_path, metavar="FILE", help="also write the results, with every kernel choice"
    )
    bench.add_argument("--chart", type=user_path, metavar="FILE", help="also draw the models' ratios, as SVG")
    bench.add_argument("--miniature", action="store_true", help="tiny models: tests the benchmark, measures nothing")
    bench.add_argument("--incumbent", type=user_path, metavar="PATH", help="also time the ComfyUI-GGUF checkout there")
    bench.add_argument("--portable", action="store_true", help="only the kernels that a GeForce card can run")
    steps = bench.add_argument_group("the steps and defaults suites")
    steps.add_argument("--models", nargs="+", choices=STEP_MODELS, metavar="NAME", help="%(choices)s")
    sweep = bench.add_argument_group("the prefill suite")
    sweep.add_argument("--types", nargs="+", metavar="TYPE", help="GGUF types")
    sweep.add_argument("--shapes", nargs="+", type=_shape, metavar="NxK", help="weight shapes")
    sweep.add_argument("--tokens", nargs="+", type=_positive, metavar="M", help="rows of activations")
    sweep.add_argument("--samples", type=_positive, metavar="COUNT", help="timings that each median is of")
    vae = bench.add_argument_group("the vae suite")
    source = vae.add_mutually_exclusive_group()
    source.add_argument("--families", nargs="+", choices=VAE_FAMILIES, metavar="NAME", help="%(choices)s")
    source.add_argument("--file", type=user_path, metavar="PATH", help="your own VAE, in place of random ones")
    vae.add_argument("--size", type=_size, metavar="FxHxW", help="frames, height and width of the clip")
    bench.set_defaults(command=_bench)


def _bench(options: argparse.Namespace) -> int:
    for flag, path in (("--json", options.json), ("--chart", options.chart)):
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            return fail(f"cannot write {path}: give {flag} a file in a folder that exists")
    if options.file is not None and options.suites != ["vae"]:
        return fail("--file is for the vae suite: run `comfy-sear bench vae --file PATH`")
    if options.file is not None and not options.file.is_file():
        return fail(f"cannot read {options.file}: give --file a GGUF or safetensors VAE")
    from ..headless.locate import require_comfyui

    try:
        require_comfyui()
    except FileNotFoundError as error:
        return fail(str(error))

    if options.portable:
        os.environ["SEAR_PORTABLE"] = "1"  # which the servers that some suites start inherit
    import torch

    from ..bench import incumbent, measure, runner
    from ..gguf import BLOCK_TYPES, ModelFileError

    if not (options.miniature or torch.cuda.is_available()):
        return fail("the benchmark needs a CUDA GPU, and torch sees none; --miniature runs it on the CPU")
    given = {field.name: value for field in dataclasses.fields(Sweep) if (value := getattr(options, field.name))}
    sweep = dataclasses.replace(MINIATURE_SWEEP if options.miniature else Sweep(), **given)
    if unknown := set(sweep.types) - set(BLOCK_TYPES):
        return fail(f"unknown type {min(unknown)}: --types takes {', '.join(BLOCK_TYPES)}")
    try:
        suites = SUITES if "all" in options.suites or not options.suites else options.suites
        failures = runner.run(suites, options.json, options.chart, options.miniature, sweep, options.incumbent)
    except (incumbent.Unusable, ModelFileError) as error:
        return fail(str(error))
    except measure.WrongResult as error:
        return fail(f"wrong result in {error}")
    return fail("\n  ".join(["some rows are missing:", *failures])) if failures else 0


def _suite(text: str) -> str:
    if text not in ("all", *SUITES):  # before Python 3.12, argparse's own `choices` refuses an empty list
        raise argparse.ArgumentTypeError(f"{text!r} is not all, or one of {', '.join(SUITES)}")
    return text


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _shape(text: str) -> tuple[int, int]:
    n, _, k = text.partition("x")
    if not k.isdecimal() or int(k) % 256:
        raise argparse.ArgumentTypeError(f"{text!r} is not NxK with K a multiple of 256")
    return _positive(n), _positive(k)


def _size(text: str) -> tuple[int, ...]:
    if text.count("x") != 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not FRAMESxHEIGHTxWIDTH")
    size = tuple(map(_positive, text.split("x")))
    if min(size[1:]) < 64:
        raise argparse.ArgumentTypeError(f"{text!r} is smaller than 64 x 64, which not every VAE takes")
    return size
