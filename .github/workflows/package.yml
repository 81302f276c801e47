# Builds the wheel and the archive of a tag, and keeps them with the run. It publishes nothing.
name: Package

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup default 1.95
      - run: deploy/package
      - run: deploy/check-package
      - name: Check that the tag names this version
        run: test -f "dist/reflexd-${GITHUB_REF_NAME#v}-x86_64-unknown-linux-gnu.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: reflexd-linux-x86_64
          path: dist/
          if-no-files-found: error
