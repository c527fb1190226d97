#!/bin/bash
set -e
sed -i '/^\[server\]/,/^$/s/^port = .*/port = 9090/' service.ini
