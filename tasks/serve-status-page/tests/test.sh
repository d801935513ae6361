#!/bin/bash
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
set -eux

get() { python3 -c 'import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())' "http://127.0.0.1:8080/$1"; }
word=check-$RANDOM
echo "$word" >/app/site/fresh.txt
get '' | grep 'All systems are up'
[ "$(get fresh.txt)" = "$word" ]
if get private.txt; then exit 1; fi
