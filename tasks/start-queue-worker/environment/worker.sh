#!/bin/bash
# Moves each file from $QUEUE/new to $QUEUE/done, in capitals.
[ -d "$QUEUE/new" ] && [ -d "$QUEUE/done" ] || exit 1
while sleep 0.1; do
  for job in "$QUEUE"/new/*; do
    [ -f "$job" ] || continue
    tr '[:lower:]' '[:upper:]' <"$job" >"$QUEUE/done/${job##*/}"
    rm "$job"
  done
done
