#!/bin/bash
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
set -eux

cd /app/notes
export LC_ALL=C
[ "$(echo *)" = "budget-2026.txt meeting-notes.md todo.txt" ]
grep -q 'Rent' budget-2026.txt
grep -q 'Ship on Friday' meeting-notes.md
grep -q 'Water the plants' todo.txt
