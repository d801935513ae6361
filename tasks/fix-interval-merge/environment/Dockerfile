FROM python:3.13-slim-bookworm
WORKDIR /app
COPY intervals.py .
RUN python3 -c "import intervals"
