#!/bin/bash
set -eu
mkdir -p /var/spool/jobs/new /var/spool/jobs/done
QUEUE=/var/spool/jobs nohup bash worker.sh >worker.log 2>&1 &
