name: kvcheck
description: Checks a change to SGLang, vLLM or FreeToken for KV cache faults and host syncs, with no GPU.
inputs:
  target:
    description: The engine's checkout.
    default: .
  base:
    description: The git revision before the change. What it has too does not fail the job.
    default: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha }}
  arguments:
    description: More options for `kvcheck run`, split at spaces.
    default: ""
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      id: python
      with:
        python-version: "3.12"
        update-environment: false
    - name: Install kvcheck
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/kvcheck"
        "$RUNNER_TEMP/kvcheck/bin/pip" install --quiet torch --index-url https://download.pytorch.org/whl/cpu
        "$RUNNER_TEMP/kvcheck/bin/pip" install --quiet "${GITHUB_ACTION_PATH}[triton]"
    - uses: actions/cache@v4
      with:
        path: ${{ runner.temp }}/kvcheck-corpus
        key: kvcheck-corpus-${{ github.run_id }}-${{ github.run_attempt }}-${{ strategy.job-index }}
        restore-keys: kvcheck-corpus-
    - name: Check the change
      shell: bash
      env:
        TARGET: ${{ inputs.target }}
        BASE: ${{ inputs.base }}
        ARGUMENTS: ${{ inputs.arguments }}
      run: PATH=$RUNNER_TEMP/kvcheck/bin:$PATH "$GITHUB_ACTION_PATH/ci/action"
    - uses: actions/upload-artifact@v4
      if: failure()
      with:
        name: kvcheck-${{ github.job }}-${{ strategy.job-index }}
        path: ${{ runner.temp }}/kvcheck-out
