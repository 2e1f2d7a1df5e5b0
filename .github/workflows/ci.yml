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
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2 # for the Pythons and tools that the runner lacks
      - run: .ci/run
        shell: bash -el {0}
        env:
          REQUIRE_LIBTPU: 1
