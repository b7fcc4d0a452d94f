"""What the GPU benchmarks' commands share: their options, their device, and how they record results."""

import argparse
import json
from pathlib import Path

import opencl_ffi


def new_parser(description, results):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "results" / results)
    return parser


def cuda_device(parser):
    device = opencl_ffi.current_device()
    if not device.runs_in_xla:
        parser.error(f"this needs JAX on CUDA and its GPU as the device, but the device is {device}")
    return device


def record(path, result):
    path.write_text(json.dumps(result, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
