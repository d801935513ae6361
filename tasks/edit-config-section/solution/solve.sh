#!/bin/bash
set -eu
sed -i '/^\[database\]/,/^\[/ s/^port = .*/port = 6432/' service.ini
