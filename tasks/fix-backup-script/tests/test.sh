#!/bin/bash
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
set -eux

cd "$(mktemp -d)"
mkdir -p "my files/a folder" empty
echo one >"my files/plain.txt"
echo two >"my files/with  two spaces.txt"
[ "$(bash /app/backup.sh "my files" "the copy")" = 2 ]
[ "$(cat "the copy/plain.txt.bak")" = one ]
[ "$(cat "the copy/with  two spaces.txt.bak")" = two ]
[ "$(bash /app/backup.sh empty nothing)" = 0 ]
