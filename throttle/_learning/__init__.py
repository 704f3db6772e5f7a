"""Finding a vendor's limits from its replies, in seconds, with no I/O, lock or clock.

Read it in this order: `evidence`, the models in `shown` and `hidden`, and the decision in
`learner`. What it decides is a list of gates, from `_model.allowance`, which any store can enforce.
"""
