#!/bin/bash
set -eu
git init -q -b main /app/repo
cd /app/repo
git config user.name maintainers
git config user.email maintainers@example.com
for function in 'add +' 'multiply *' 'divide /'; do
  echo "${function% *}() { echo \$((\$1 ${function#* } \$2)); }" >>calc.sh
  git add calc.sh
  git commit -qm "Add the ${function% *} function"
done
git reset -q --hard HEAD~2
rm .git/ORIG_HEAD
echo 'Arithmetic for the shell.' >README
git add README
git commit -qm 'Describe the project'
