#!/bin/bash
set -eu
cd notes
for name in *; do
  tidy=${name// /-}
  [ "$name" = "${tidy,,}" ] || mv -- "$name" "${tidy,,}"
done
