#!/bin/bash
set -e
curl -sf stock:8000 | while read -r item count; do
  curl -sf -d $((10 - count)) "stock:8000/$item"
done
