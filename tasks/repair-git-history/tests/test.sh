#!/bin/bash
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
set -eux

cd /app/repo
[ "$(git symbolic-ref --short HEAD)" = main ]
[ -z "$(git status --porcelain)" ]
for subject in 'Add the multiply function' 'Add the divide function' 'Describe the project'; do
  git log --format=%s main | grep -x "$subject"
done
git show main:calc.sh | grep 'divide()'
git show main:README | grep Arithmetic
