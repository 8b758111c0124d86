# Lints the source and runs the quick tests. The other tiers need root and a Slurm cluster, which .ci/run sets up.
name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      PIP_NO_CACHE_DIR: "1" # torch comes with CUDA's libraries, and a second copy of them could fill the runner's disk.
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make setup
      - run: make lint
      - run: make test
