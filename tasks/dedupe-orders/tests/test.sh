#!/bin/bash
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
set -eux

[ "$(cat /app/orders.csv)" = "$(cat /tests/expected.csv)" ]
