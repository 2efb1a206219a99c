# Runs a commit on our own machine. A copy of this file lives in the private repository that owns the runner;
# CONTRIBUTING.md says why. The one runner takes one job at a time, so timings have the card to themselves.
name: GPU

on:
  workflow_dispatch:
    inputs:
      commit:
        description: The full hash of a commit that you have read. A pull request's branch can move after review.
        required: true
      operator:
        description: The operator for the perf report
        required: true
        default: gather_backward

permissions:
  contents: read

jobs:
  gpu:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    env:
      COMMIT: ${{ inputs.commit }}
      OP: ${{ inputs.operator }}
      BASE: origin/main
    defaults:
      run:
        shell: bash
    steps:
      - name: Refuse anything but a full hash
        run: '[[ "$COMMIT" =~ ^[0-9a-f]{40}$ ]]'
      - uses: actions/checkout@v5
        with:
          repository: ${{ vars.SOURCE_REPOSITORY }}
          ref: ${{ inputs.commit }}
          fetch-depth: 0
          persist-credentials: false
      - name: Set up every optional library, and refuse to test in the interpreter
        run: |
          python="$(python3 tools/find_python.py test)"
          "$python" -c 'import torch; print(torch.cuda.get_device_name())'
          echo "PYTHON=$python" >> "$GITHUB_ENV"
      - run: make test
      - run: make pr-report | tee -a "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        with:
          name: records
          path: build/pr-report/*.json
