# Builds and tries the wheels for each platform, and keeps them as the run's artifacts.
# It has never run: docs/platforms.md says what has. It publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    name: ${{ matrix.platform }}
    runs-on: ${{ matrix.runner }}
    # Debian 12, for its older glibc. Where there is no image, the job runs on the runner itself.
    container:
      image: ${{ matrix.image || '' }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - platform: linux-x86_64
            runner: ubuntu-24.04
            image: python:3.13-bookworm
            backend: vulkan
            kernels: avx2
          - platform: linux-aarch64
            runner: ubuntu-24.04-arm
            image: python:3.13-bookworm
            backend: vulkan
            kernels: dotprod
          - platform: macos-arm64
            runner: macos-15
            backend: metal
            kernels: dotprod
          - platform: windows-x86_64
            runner: windows-2025
            backend: vulkan
            kernels: avx2
    env:
      CORTEXLITE_BACKEND: ${{ matrix.backend }} # so that a missing SDK is an error
      PYTHON: python
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        if: ${{ !matrix.image }}
        with:
          python-version: "3.13"
      - uses: mamba-org/setup-micromamba@v2 # with which scripts/wheels fetches the Vulkan SDK
        if: matrix.backend == 'vulkan'
        with:
          init-shell: none
      - run: scripts/wheels
        shell: bash
      - run: python -m scripts.first_reply dist/wheels --kernels=${{ matrix.kernels }}
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ matrix.platform }}
          path: dist/wheels
          if-no-files-found: error
          compression-level: 0
