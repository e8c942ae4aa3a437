name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  release:
    needs: ci
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: pipx run build
      - name: The tag must be the package's version
        run: test -f "dist/ams_addon-${GITHUB_REF_NAME#v}.tar.gz"
      - run: gh release create "$GITHUB_REF_NAME" dist/* --notes-file CHANGELOG.md
        env:
          GH_TOKEN: ${{ github.token }}
