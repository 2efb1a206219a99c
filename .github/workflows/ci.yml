name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  PIP_NO_CACHE_DIR: "1" # torch's wheels would fill the runner's disk twice

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint
      - run: go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
      - run: PATH="$(go env GOPATH)/bin:$PATH" make lint-workflows

  gate:
    name: Tests and gate, ${{ matrix.torch }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include: # the oldest that is supported, and the newest with the Triton that it brings
          - { python: "3.10", torch: "torch==2.11.0" }
          - { python: "3.14", torch: "torch" }
    env:
      BASE: ${{ github.event.pull_request.base.sha || 'HEAD^' }}
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: pip install "$TORCH"
      - run: make gate
      - name: Put the coverage in the summary
        if: ${{ !cancelled() && hashFiles('build/coverage.md') != '' }}
        run: cat build/coverage.md >> "$GITHUB_STEP_SUMMARY"

  wheel:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make wheel
      - uses: actions/upload-artifact@v6
        with:
          name: wheel
          path: dist/*.whl
