#!/bin/bash
# shellcheck disable=all
mkdir -p $2
count=0
ls $1 | while read name; do
  [ -f $1/$name ] || continue
  cp $1/$name $2/$name.bak
  count=$((count + 1))
done
echo $count
