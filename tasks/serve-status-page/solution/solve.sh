#!/bin/bash
set -eu
python3 -m http.server 8080 --bind 127.0.0.1 --directory site &
until (: </dev/tcp/127.0.0.1/8080) 2>/dev/null; do sleep 0.1; done
