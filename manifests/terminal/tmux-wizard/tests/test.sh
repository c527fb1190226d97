#!/bin/bash
if [ "$(cat /app/project.conf)" = "name=atlas workers=4" ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
