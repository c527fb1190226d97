#!/bin/bash
set -e
mkdir site
echo ok > site/health
nohup python3 -m http.server 8080 --directory site > /dev/null 2>&1 &
until curl -sf localhost:8080/health; do sleep 0.1; done
