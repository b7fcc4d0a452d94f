"""Imported .mnn and ONNX models: accuracy at 4 bits, speed, and the cost of importing and exporting.

    python -m benchmarks.graphs [--face FOLDER] [accuracy | speed | integers | cost ...]

FOLDER is a clone of github.com/Linzaer/Ultra-Light-Fast-Generic-Face-Detector-1MB. Each part replaces its own
entry in the results file.
"""

import argparse
import importlib
import json
from pathlib import Path

RESULTS = Path(__file__).parent.parent / "results" / "graphs.json"
PARTS = ("accuracy", "speed", "integers", "cost")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--face", type=Path, metavar="FOLDER", help="without it, only MiniLM is timed")
    parser.add_argument("--seconds", type=float, default=6, help="of timing for each model")
    options = parser.parse_args()
    for name in options.parts or PARTS:
        result = importlib.import_module(f"benchmarks.graphs.{name}").measure(options)
        print(name, json.dumps(result, indent=2), flush=True)
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        RESULTS.write_text(json.dumps(results | {name: result}, indent=2) + "\n")


if __name__ == "__main__":
    main()
