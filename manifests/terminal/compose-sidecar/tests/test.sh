#!/bin/bash
if [ "$(curl -sf stock:8000 | xargs)" = "bolts 10 nuts 10" ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
