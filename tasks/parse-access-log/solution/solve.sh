#!/bin/bash
set -eu
export LC_ALL=C
cut -d' ' -f1,9 access.log | grep ' 5..$' | cut -d' ' -f1 | sort | uniq -c | sort -k1,1nr -k2,2 |
  while read -r count address; do echo "$address $count"; done >errors.txt
