FROM buildpack-deps:bookworm-scm
WORKDIR /app
COPY make-repo.sh /tmp/
RUN bash /tmp/make-repo.sh && rm /tmp/make-repo.sh
