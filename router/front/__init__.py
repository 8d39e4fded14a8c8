"""One address for several routers. HAProxy carries the traffic, and the front tells it where each model is.

    client ─► HAProxy ── a model that is loaded ──────────────► router
                 └─ anything else ─► app ─► relay: place it ──► router
                                      └───► union: ask them all

`machines` reads each router's report twice a second, `placement` turns the reports into a table, and `haproxy` keeps
its child's map equal to that table. The front stores nothing, and never resolves a name or checks a client's key: it
asks the routers, with the client's own headers. `protocol` is all that a router knows of it.
"""
