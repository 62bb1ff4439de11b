name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # The lab takes its kernel from Debian's packages.
    container: debian:bookworm
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        kernel: ["6.12", "6.1"]
    env:
      RDMAPY_LAB_KERNEL: ${{ matrix.kernel }}
    steps:
      - uses: actions/checkout@v4
      # For Python 3.10 and the newest, which Debian does not have.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run
