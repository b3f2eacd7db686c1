name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  image:
    strategy:
      matrix:
        include:
          - {architecture: amd64, runner: ubuntu-24.04}
          - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95
      - run: cargo --locked xtask image --output "sluice-${{ matrix.architecture }}.tar"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.architecture }}
          path: sluice-${{ matrix.architecture }}*.tar

  publish:
    needs: image
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Push the agent's image and the drill's, each for both processors
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for suffix in "" -drill; do
            image="ghcr.io/${GITHUB_REPOSITORY,,}$suffix:${GITHUB_REF_NAME#v}"
            for architecture in amd64 arm64; do
              skopeo copy --preserve-digests "oci-archive:dist/sluice-$architecture$suffix.tar" "docker://$image-$architecture"
            done
            docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          done
      - name: Attach the archives and the chart to a release
        run: |
          version=${GITHUB_REF_NAME#v}
          helm package deploy/chart --version "$version" --app-version "$version" --destination dist
          (cd dist && sha256sum sluice-* >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
