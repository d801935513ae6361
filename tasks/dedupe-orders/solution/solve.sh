#!/bin/bash
set -eu
cat -n orders.csv | sort -s -u -k2 | sort -n | cut -f2- >unique.csv
mv unique.csv orders.csv
