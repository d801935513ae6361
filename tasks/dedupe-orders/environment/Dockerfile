FROM debian:bookworm-slim
WORKDIR /app
COPY orders.csv .
