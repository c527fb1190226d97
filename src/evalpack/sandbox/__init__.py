"""Snapshots, the runtimes that boot them, and the client's handle on a running sandbox."""
