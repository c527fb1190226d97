#!/bin/bash
if [ "$(xargs < /app/sorted.txt)" = "9 25 100" ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
