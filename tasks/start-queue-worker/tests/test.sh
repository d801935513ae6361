#!/bin/bash
trap 'echo $(($? == 0)) >/logs/verifier/reward.txt' EXIT
set -eux

job=job-$RANDOM
echo "hello $job" >"/var/spool/jobs/$job"
mv "/var/spool/jobs/$job" /var/spool/jobs/new/
for _ in {1..100}; do
  [ -e "/var/spool/jobs/new/$job" ] || break
  sleep 0.1
done
[ "$(cat "/var/spool/jobs/done/$job")" = "HELLO ${job^^}" ]
