import json
import re
import subprocess

from support.paths import ROOT


def test_the_script_the_workflow_and_the_manual_have_the_same_steps():
    script = (ROOT / ".ci/run").read_text()
    default = re.search(r"^default=\((.*)\)", script, re.MULTILINE)[1].split()
    refused = subprocess.run(["bash", ROOT / ".ci/run", "lint", "typo"], capture_output=True, text=True)
    assert (refused.returncode, refused.stdout) == (2, "")
    *long, last = re.fullmatch(r"No step is called 'typo'.*: (.*)\n", refused.stderr)[1].split()
    assert last == "cuda"

    # The step for CUDA needs a real GPU, so it is in neither tier.
    assert long == [step for step in re.findall(r"^step_(\w+)\(\)", script, re.MULTILINE) if step != "cuda"]
    workflow = (ROOT / ".github/workflows/ci.yml").read_text()
    assert [json.loads(each) for each in re.findall(r"[&|] '(\[.*\])'", workflow)] == [default, long]
    manual = (ROOT / "docs/reference/testing.md").read_text()
    rows = re.findall(r"^\| (default|long) \| `(\w+)`", manual, re.MULTILINE)
    assert rows == [("default" if step in default else "long", step) for step in long]
