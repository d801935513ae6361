#!/bin/bash
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
set -eux

PYTHONPATH=/app python3 /tests/check_merge.py
