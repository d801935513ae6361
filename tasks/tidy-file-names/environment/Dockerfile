FROM debian:bookworm-slim
WORKDIR /app
COPY notes notes
