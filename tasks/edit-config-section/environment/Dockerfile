FROM debian:bookworm-slim
WORKDIR /app
COPY service.ini .
