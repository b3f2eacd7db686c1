# The same images as `cargo xtask image` makes, for those who build with Docker.
# The agent's is the default, and `--target drill` gives the drill's.
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
# With --target, the flags leave out the build scripts and macros, which cannot be static.
RUN target=$(rustc --print host-tuple) \
    && export OPENSSL_STATIC=1 \
    && export RUSTFLAGS="-Ctarget-feature=+crt-static -Clink-arg=-Wl,-z,pack-relative-relocs --remap-path-prefix=$CARGO_HOME=/cargo" \
    && cargo build --locked --release --package=sluice-agent --target="$target" \
    && cargo build --locked --release --package=sluice-drill --target="$target" \
    && cp "target/$target/release/sluice" "target/$target/release/sluice-drill" /

FROM scratch AS drill
COPY --from=build /sluice-drill /sluice-drill
ENTRYPOINT ["/sluice-drill"]

FROM scratch
COPY --from=build /sluice /sluice
ENV GLIBC_TUNABLES=glibc.malloc.arena_max=64:glibc.malloc.top_pad=16384:glibc.malloc.mxfast=0
ENTRYPOINT ["/sluice"]
