#!/bin/bash
if [ "$(curl -sf localhost:8080/health)" = ok ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
