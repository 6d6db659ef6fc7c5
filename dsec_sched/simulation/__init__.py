"""`dsec-sched simulate`: the real placement, admission and reclaim policy, on a virtual clock. See docs/simulation.md.

`scenario` is the load, `node` stands in for one host, `cluster` joins the nodes, and `outcome` is what came of it.
"""
