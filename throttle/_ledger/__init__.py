"""One key's arithmetic, in microseconds, with no I/O, lock or clock.

Its one other copy is in stores/redis/lua. Change both; tests compare them.
"""
