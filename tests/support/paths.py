"""Where the tests find the checkout and their own files."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
DATA = TESTS / "data"
MNN_CASES = DATA / "mnn-cases"
