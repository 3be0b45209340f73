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
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04  # for nvcc; no GPU is used
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run

  oldest-torch:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: make test-oldest
