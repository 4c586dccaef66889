# From the top of the repository: docker build -f examples/kserve/Dockerfile -t tracekiln-serve:0.1.1 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock README.md ./
COPY src src
COPY benches/*.rs benches/
COPY examples/*.rs examples/
COPY tests tests
RUN cargo install --locked --path . --no-default-features --features serve,cuda --root /installed

FROM debian:bookworm-slim
COPY --from=build /installed/bin/tracekiln-serve /usr/local/bin/
USER 65534
ENTRYPOINT ["tracekiln-serve"]
