FROM python:3.13-slim-bookworm
WORKDIR /app
COPY site site
RUN python3 -c "import secrets; print(secrets.token_hex())" >private.txt
