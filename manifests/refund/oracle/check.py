"""Passes if order 1042, and no other, was refunded exactly once."""

import sqlite3
import sys

refunded = sqlite3.connect("/app/shop.db").execute("select order_id from refunds").fetchall()
print("refunded:", refunded)
sys.exit(refunded != [(1042,)])
