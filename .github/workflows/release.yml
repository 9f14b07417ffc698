# Builds what a release consists of, and keeps it as artifacts of the run. It publishes nothing.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  files:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          # That of vLLM's image, for which the single file then holds bytecode.
          python-version: "3.12"
      - run: python3 -m pip wheel --no-deps --wheel-dir dist .
      - run: scripts/build-single-file
      - name: The tag is the version
        run: test "$(dist/vllm-up --version)" = "vllm-up ${GITHUB_REF_NAME#v}"
      - uses: actions/upload-artifact@v4
        with:
          name: vllm-up
          path: |
            dist/*.whl
            dist/vllm-up
  image:
    needs: files
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - name: Make room for vLLM's image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc /opt/hostedtoolcache
      - name: Build
        run: >-
          docker build --tag "vllm-up:${GITHUB_REF_NAME#v}" --build-arg "REVISION=$GITHUB_SHA"
          --build-arg "SOURCE=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
      - run: docker run --rm "vllm-up:${GITHUB_REF_NAME#v}" --version
      - run: docker save "vllm-up:${GITHUB_REF_NAME#v}" | zstd -T0 -o image.tar.zst
      - uses: actions/upload-artifact@v4
        with:
          name: image-${{ matrix.arch }}
          path: image.tar.zst
          compression-level: 0
