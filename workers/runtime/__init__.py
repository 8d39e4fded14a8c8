"""What every built-in worker has, whatever its kind.

`lifecycle` talks to the router and `server` to clients. The model lives on the thread of `inference`. `estimates` says
what a piece of work will take, and `allowance` gets that from the router before the work begins.
"""
