#!/bin/bash
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
set -eux

[ "$(cat /app/service.ini)" = "$(cat /tests/expected.ini)" ]
