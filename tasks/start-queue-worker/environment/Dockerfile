FROM debian:bookworm-slim
WORKDIR /app
COPY worker.sh .
