#!/bin/bash
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
set -eux

[ "$(cat /app/errors.txt)" = "$(cat /tests/expected.txt)" ]
