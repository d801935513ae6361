from intervals import merge

assert merge([]) == []
assert merge([(1, 10), (2, 3)]) == [(1, 10)]
assert merge([(1, 2), (2, 3), (5, 6)]) == [(1, 3), (5, 6)]

bookings = [(8, 9), (1, 4), (3, 5)]
assert merge(bookings) == [(1, 5), (8, 9)]
assert bookings == [(8, 9), (1, 4), (3, 5)]
