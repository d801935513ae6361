#!/bin/bash
set -eu
cd repo
lost=$(git reflog --format='%H %s' | grep -m1 'Add the divide function' | cut -d' ' -f1)
git rebase "$lost"
