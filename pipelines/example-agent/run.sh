#!/bin/bash
# An agent with no model: it knows a few chores by their wording, and gives up on the rest.
# A real one would send the instruction to the model named in $EVALWRIGHT_MODEL.
set -eu

instruction=$(tr '\n' ' ')
path=$(grep -o '/app/[a-z./]*[a-z]' <<<"$instruction" | head -n 1)
echo "Working on $path"

case $instruction in
*"duplicate lines"*)
  unique=$(cat -n "$path" | sort -s -u -k2 | sort -n | cut -f2-)
  echo "$unique" >"$path"
  ;;
*"lower case"*)
  for file in "$path"/*; do
    tidy=$(tr '[:upper:] ' '[:lower:]-' <<<"$file")
    [ "$file" = "$tidy" ] || mv -v "$file" "$tidy"
  done
  ;;
*"server errors"*)
  grep -E '" 5[0-9]{2} ' "$path" | cut -d' ' -f1 | sort | uniq -c | LC_ALL=C sort -k1,1nr -k2,2 |
    sed -E 's/ *([0-9]+) (.*)/\2 \1/' >/app/errors.txt
  ;;
*"set \`port\`"*)
  # It overlooks the section, as a hasty agent might.
  sed -i "s/^port = .*/port = $(grep -oE '[0-9]{4}' <<<"$instruction")/" "$path"
  ;;
*) echo "I do not know how to do this." ;;
esac
