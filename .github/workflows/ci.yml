name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  step:
    name: ${{ matrix.step }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        # A change gets the default tier. The weekly run, and one started by hand, get the long tier.
        step: >-
          ${{ fromJSON(contains(fromJSON('["push", "pull_request"]'), github.event_name)
          && '["lint", "docs", "tests", "gpu", "arm", "wheel"]'
          || '["lint", "docs", "tests", "gpu", "arm", "wheel", "slow", "builtin", "armjax", "pocl", "callback", "intel", "oclgrind", "llamacpp", "models", "nnx", "newest"]') }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip cannot install from a shallow clone's git URL
      - uses: actions/setup-python@v5
        with:
          # The last one is the default.
          python-version: |
            3.12
            3.11
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.step == 'llamacpp' || matrix.step == 'armjax'
      - run: bash .ci/run ${{ matrix.step }}
        env:
          CI_JAX: ${{ github.event_name == 'schedule' && 'newest' || 'oldest' }}

  # A plain install on real Arm CPUs, where no driver serves the CPU.
  machine:
    name: ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04-arm, macos-latest]
    env:
      PYOPENCL_CTX: built-in
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install . pytest pytest-xdist
      - run: mnnjax compare
      - run: mnnjax devices --check
      - run: pytest -q -n 2 tests/ops/test_equivalence.py tests/ops/test_random.py -k "not reference and not gpu"
