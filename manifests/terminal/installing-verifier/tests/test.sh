#!/bin/bash
pip install --quiet --no-cache-dir --target /tmp/checkers iniconfig
PYTHONPATH=/tmp/checkers python3 /tests/check.py
if [ $? = 0 ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
