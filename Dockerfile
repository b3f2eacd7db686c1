# The same image as `cargo xtask image` makes, for those who build with Docker.
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
# With --target, the flags leave out the build scripts and macros, which cannot be static.
RUN target=$(rustc --print host-tuple) \
    && RUSTFLAGS="-Ctarget-feature=+crt-static --remap-path-prefix=$CARGO_HOME=/cargo" \
       cargo build --locked --release --package=sluice-agent --target="$target" \
    && cp "target/$target/release/sluice" /sluice

FROM scratch
COPY --from=build /sluice /sluice
ENTRYPOINT ["/sluice"]
