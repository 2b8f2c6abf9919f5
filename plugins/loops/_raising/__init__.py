"""The `raise-loops` pass, which turns a loop of independent trips into whole-array ops.

`_straight.py` takes the regions out of a body, `_trips.py` asks the dependence analysis whether
each op may run for all trips at once, and `_batch.py` makes the counter an axis. `_products.py`
then finds matrix products, and `_costs.py` says whether the result is better than the loop.
"""
