#!/bin/bash
set -e
answer() {
  until tmux capture-pane -p -t setup | grep -q "$1"; do sleep 0.1; done
  tmux send-keys -t setup "$2" Enter
}
tmux new-session -d -s setup ./wizard
answer 'Project name' atlas
answer Workers 4
until [ -f project.conf ]; do sleep 0.1; done
